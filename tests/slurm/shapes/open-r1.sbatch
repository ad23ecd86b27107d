#!/bin/bash
# As open-r1 does: a shortened option, and a command line that each task's shell expands.
#SBATCH --job-name=r1 --nodes=3 --ntasks-per-node=1 --exclusive --gres=gpu:4 --partition=train --requeue
#SBATCH --output=./logs/%x-%j.out
#SBATCH --err=./logs/%x-%j.err
set -x -e
first=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
launch="./trainer --num_machines $SLURM_NNODES --main_process_ip $first --machine_rank \$SLURM_PROCID"
options=" --wait=60  --kill-on-bad-exit=1 "
srun $options --jobid $SLURM_JOB_ID bash -c "$launch --role \$SLURMD_NODENAME:" 2>&1
echo ended > after.txt
