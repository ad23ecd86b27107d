#!/bin/bash
#SBATCH --array=1-5:2%1 --job-name=parts --gres=gpu:1 --output=part-%A_%a.txt
echo "$SLURM_ARRAY_TASK_ID of $SLURM_ARRAY_TASK_COUNT, $SLURM_ARRAY_TASK_MIN to $SLURM_ARRAY_TASK_MAX"
