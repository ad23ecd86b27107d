#!/bin/bash
#SBATCH --nodes=2 --exclusive
SLURM_LABELIO=1 srun echo labelled >> seen.txt
SLURM_LABELIO=0 srun echo plain >> seen.txt
SLURM_WORKING_DIR=logs srun -N1 bash -c 'basename "$PWD"' >> seen.txt
SLURM_STDOUTMODE=task%t.txt srun echo filed
SLURM_DISTRIBUTION=cyclic srun -n4 ./trainer cyclic
