#!/bin/bash
# As the launchers of the ML Engineering book do: srun at the head of a pipe.
#SBATCH --job-name=launcher --nodes=3 --ntasks-per-node=1 --gres=gpu:4 --time=0:10:00 --exclusive --output=%x-%j.out
set -eo pipefail
export COMMAND="./trainer --nnodes $SLURM_NNODES"
srun --wait=60 --kill-on-bad-exit=1 --jobid $SLURM_JOB_ID bash -c "$COMMAND" 2>&1 | tee -a main.txt
