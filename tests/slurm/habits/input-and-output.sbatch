#!/bin/bash
#SBATCH --nodes=3 --job-name=streams
printf 'a\nb\n' | srun --label cat > labelled.txt
srun bash -c 'echo out; echo err >&2' > out.txt 2> err.txt
srun --output=task-%t-%n.txt printenv SLURM_PROCID
srun --output=both.txt bash -c 'echo out; echo err >&2'
srun -N1 -n1 --output=again.txt echo first
srun -N1 -n1 --output=again.txt echo second
srun -N1 -n1 --output=again.txt --open-mode=append echo third
