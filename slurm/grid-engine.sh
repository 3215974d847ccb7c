#!/bin/bash
# Runs a command to its end under Grid Engine, with one rank for each slot that it can give:
#   qsub -pe mpi 8-32 -l h_rt=4:00:00 job.sh python train.py
# `qconf -spl` lists the site's parallel environments.
# Options for `hpcshard launch` go before the command, and end with --.

#$ -N train
#$ -S /bin/bash
#$ -cwd
#$ -V
#$ -j y
# Come back after a dead node too.
#$ -r y

# The login shell that runs a job may have reset the PATH that qsub had.
PATH=$SGE_O_PATH:$PATH

# With exec, signals reach the supervisor, and an exit with 99 requeues the job.
exec hpcshard launch "$@"
