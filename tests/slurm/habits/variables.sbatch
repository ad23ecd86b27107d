#!/bin/bash
#SBATCH --nodes=3 --ntasks-per-node=2 --job-name=variables
names='JOB_NAME|JOB_NODELIST|NODELIST|JOB_NUM_NODES|NNODES|NTASKS|NPROCS|NTASKS_PER_NODE|TASKS_PER_NODE|PROCID|LOCALID|NODEID'
names+='|RESTART_COUNT|STEP_ID|STEP_NODELIST|STEP_NUM_NODES|STEP_NUM_TASKS|STEP_TASKS_PER_NODE'
env | grep -E "^SLURM_($names)=" > script.txt
srun -N2 -n3 bash -c "env | grep -E '^SLURM_($names)=' | sed \"s/^/\$SLURM_PROCID /\"" > step.txt
