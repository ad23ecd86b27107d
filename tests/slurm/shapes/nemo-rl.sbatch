#!/bin/bash
# As NeMo-RL does, less its container: it asks about the nodes, starts servers in the background and runs a driver beside them.
#SBATCH --nodes=3 --exclusive --gres=gpu:4 --account=lab --job-name=rl --partition=train --time=1:0:0 --dependency=singleton
set -eoux pipefail
gpus=$(sinfo -p $SLURM_JOB_PARTITION -h -o %G | cut -d'(' -f1 | awk -F: '{print $NF}')
hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))
[[ $(scontrol show node "${hosts[0]}" -o) =~ CPUTot=[1-9] ]]
common="--gres=gpu:$gpus -p $SLURM_JOB_PARTITION -A $SLURM_JOB_ACCOUNT --nodes=1 --ntasks=1"
for host in "${hosts[@]}"; do
    srun $common --exact --cpus-per-task=1 -w $host -o logs/$host.log bash -c "./trainer serve $gpus; touch up-$host; sleep 600" &
done
until [[ $(ls | grep -c ^up-) == 3 ]]; do sleep 0.2; done
srun --overlap $common --jobid $SLURM_JOB_ID -w "${hosts[0]}" ./trainer drive
