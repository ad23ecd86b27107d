#!/bin/bash
# As Megatron-LM does, less its container: a task for each GPU, with labelled output in a file named by a pattern.
#SBATCH --nodes=3 --exclusive --ntasks-per-node=4 --job-name=gpt
command="$(pwd)/trainer --tensor-model-parallel-size 4"
srun -l --output=$(pwd)/logs/%x_%j_$(date +%y-%m-%d).txt sh -c "$command"
