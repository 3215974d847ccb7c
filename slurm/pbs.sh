#!/bin/bash
# Runs a command to its end under PBS, with `mpiprocs` ranks on each chunk.
# qsub gives a script no arguments, so have the command written into it:
#   hpcshard template pbs -- python train.py > job.sh
#   qsub -l select=4:ncpus=16:mpiprocs=2:ompthreads=8 -l walltime=4:00:00 job.sh
# Without ompthreads, every rank starts as many threads as its chunk has CPUs.
# Before its time is up, the job runs the same qsub again. Leave this file where it is.

#PBS -N train
#PBS -V
#PBS -j oe

cd "$PBS_O_WORKDIR" || exit
# The login shell that runs a job may have reset the PATH that qsub had.
PATH=$PBS_O_PATH

# With exec, PBS's signals reach the supervisor.
exec hpcshard launch "$@"
