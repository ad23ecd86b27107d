#!/bin/bash
# As OLMo does: a task for each GPU, distributed in blocks, through a wrapper that reads the job's variables.
#SBATCH --job-name=olmo --account=lab --output=logs/%j.log --nodes=3 --ntasks-per-node=4 --gpus-per-node=4
#SBATCH --cpus-per-task=2 --time=48:00:00 --time-min=12:00:00 --mem=0 --partition=train
srun --cpus-per-task=$SLURM_CPUS_PER_TASK --distribution=block:block --kill-on-bad-exit \
    bash -c 'export MASTER_ADDR=$(scontrol show hostnames | head -n 1); exec ./trainer $SLURM_NTASKS_PER_NODE'
