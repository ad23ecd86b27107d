#!/bin/bash
#SBATCH --nodes=3
echo "tasks=${SLURM_NTASKS-unset} restarts=${SLURM_RESTART_COUNT-unset}" > script.txt
srun ./trainer
