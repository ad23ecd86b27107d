#!/bin/bash
#SBATCH --nodes=1
export KEPT=1 OTHER=2
show='echo "$0: ${KEPT-} ${OTHER-} ${GIVEN-}"'
srun /bin/bash -c "$show" default >> seen.txt
srun --export=ALL,GIVEN="a b" /bin/bash -c "$show" all >> seen.txt
srun --export=KEPT,GIVEN=c /bin/bash -c "$show" named >> seen.txt
srun --export=NONE /bin/bash -c "$show" none >> seen.txt
(cd logs && srun bash -c 'basename "$PWD"') >> seen.txt
srun --chdir=logs bash -c 'basename "$PWD"' >> seen.txt
(ulimit -Sn 321 && srun bash -c 'ulimit -Sn') >> seen.txt
