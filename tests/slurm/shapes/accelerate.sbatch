#!/bin/bash
# As Accelerate's example does: the whole command line is one variable.
#SBATCH --job-name=multinode
#SBATCH -D .
#SBATCH --output=O-%x.%j.txt
#SBATCH --error=E-%x.%j
#SBATCH --nodes=3 --ntasks-per-node=1 --gres=gpu:4 --cpus-per-task=8 --time=01:59:00
first=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
export COMMAND="./trainer --num_processes $((SLURM_NNODES * 4)) --main_process_ip $first"
srun $COMMAND
