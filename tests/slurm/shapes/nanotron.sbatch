#!/bin/bash
# As nanotron does: memory and a quality of service, comments after directives, and directives that are switched off.
#SBATCH --job-name=nano --nodes=3
#SBATCH --ntasks-per-node=1    # one launcher on a node
#SBATCH --cpus-per-task=8 --gres=gpu:4 --mem-per-cpu=1G --exclusive --qos=high
#SBATCH -o logs/%x-%j-train.out
#SBATCz --array 1-10%1
set -x -e
export MASTER_ADDR=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
echo settings > config_${SLURM_JOB_ID}.txt
srun $UNSET_OPTIONS -u bash -c "./trainer --nnodes $SLURM_NNODES --node_rank \$SLURM_PROCID"
