#!/bin/bash
#SBATCH --nodes=3
srun bash -c 'exit $((SLURM_PROCID * 2))'; echo "highest $?" >> codes.txt
srun -N1 -n1 bash -c 'kill -KILL $$'; echo "killed $?" >> codes.txt
srun -N1 -n1 ./missing; echo "missing $(($? != 0))" >> codes.txt
srun -N4 true; echo "too many nodes $?" >> codes.txt
srun -K bash -c '[ $SLURM_PROCID = 0 ] && exit 3; sleep 60; touch survived'; echo "bad exit $(($? != 0))" >> codes.txt
srun bash -c '[ $SLURM_PROCID = 0 ] && exit 3; sleep 1; ./trainer goes-on'; echo "by default $?" >> codes.txt
exit 5
