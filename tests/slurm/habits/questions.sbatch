#!/bin/bash
#SBATCH --nodes=3 --job-name=asking --time=10
squeue -j $SLURM_JOB_ID -h -o '%j %T %D %N %l' > answers.txt
scontrol show job $SLURM_JOB_ID | grep -oE '\b(JobName|JobState|NumNodes|TimeLimit|BatchHost|Restarts)=\S+' >> answers.txt
scontrol show hostnames 'a[08-10],b' >> answers.txt
scontrol show hostlist n1,n2,n3 >> answers.txt
