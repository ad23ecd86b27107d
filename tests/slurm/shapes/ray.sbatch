#!/bin/bash
# As Ray's manual does: no GPUs are asked for, and the script passes its own sizes on.
#SBATCH --job-name=ray --cpus-per-task=5 --mem-per-cpu=1GB --nodes=3 --tasks-per-node=1 --time=00:30:00
hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
srun --nodes=$SLURM_JOB_NUM_NODES --ntasks=$SLURM_JOB_NUM_NODES \
    ./trainer --address "${hosts[0]}:6379" --num-cpus="$SLURM_CPUS_PER_TASK" -- python train.py
