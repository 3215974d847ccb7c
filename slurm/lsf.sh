#!/bin/bash
# Runs a command to its end under LSF, with one rank for each slot that it can give.
# bsub reads the script from its input, so have the command written into it:
#   hpcshard template lsf -- python train.py > job.sh
#   bsub -n 8,32 -W 4:00 < job.sh

#BSUB -J train
# Come back when the supervisor exits with 99, and after a dead node.
#BSUB -Q "99"
#BSUB -r

# LSF drops the output of a run that it requeues.
exec >>"lsf-$LSB_JOBID.${LSB_JOBINDEX:-0}.out" 2>&1

# With exec, the supervisor's exit status is the job's.
exec hpcshard launch "$@"
