#!/bin/bash
# As scripts that serve with vLLM do: a head and its workers are steps in the background.
#SBATCH --nodes=3 --ntasks-per-node=1 --gpus-per-task=4 --cpus-per-task=8
hosts=($(scontrol show hostnames $SLURM_JOB_NODELIST))
srun --nodes=1 --ntasks=1 -w ${hosts[0]} --unbuffered ./trainer --head &
for host in "${hosts[@]:1}"; do
    srun --nodes=1 --ntasks=1 --overlap -w $host ./trainer --address ${hosts[0]} &
done
wait
