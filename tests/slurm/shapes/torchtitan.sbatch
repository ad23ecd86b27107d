#!/bin/bash
# As torchtitan does: a step of one task asks the first node for its address, and a second runs everywhere.
#SBATCH --job-name=titan --ntasks=3 --nodes=3 --gpus-per-task=4 --cpus-per-task=8 --partition=train
hosts=($(scontrol show hostnames $SLURM_JOB_NODELIST))
first=$(srun --nodes=1 --ntasks=1 -w "${hosts[0]}" printenv SLURMD_NODENAME)
srun ./trainer --nnodes 3 --rdzv_endpoint "$first:29500"
echo resumed > after.txt
