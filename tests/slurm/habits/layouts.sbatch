#!/bin/bash
#SBATCH --nodes=3 --ntasks-per-node=2
srun -n1 ./trainer one
srun -N2 -n2 ./trainer two-nodes
srun -N3 -n4 ./trainer uneven
srun -N1 -n2 -w n3 ./trainer named
srun -N2 -n2 -x n1 ./trainer excluded
srun --ntasks-per-node=1 -n3 ./trainer one-each
srun -N3 -n6 -m cyclic ./trainer cyclic
