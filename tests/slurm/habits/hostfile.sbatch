#!/bin/bash
#SBATCH --nodes=3 --exclusive
printf '# a remark\nn3\nn1*2\nn3,n2\n' > hosts
export SLURM_HOSTFILE=hosts
srun -n5 ./trainer all
srun -N2 -n3 ./trainer three-on-two
srun -N1 -w n2 ./trainer named
srun -n6 ./trainer too-many || echo six refused >> refused.txt
SLURM_NTASKS=3 srun ./trainer inherited
printf 'n2\nn3\nn1\n' > hosts
srun ./trainer one-each
unset SLURM_HOSTFILE
srun -m arbitrary -w n2,n1,n2 ./trainer listed
