#!/bin/bash
# Runs a command to its end under Flux, with one rank for each GPU, or else for each core:
#   flux batch --nodes=4 --time-limit=4h job.sh python train.py
# Options for `hpcshard launch` go before the command, and end with --.
# Before its time is up, the job submits a copy of itself.

# flux: --job-name=train

# With exec, Flux's signals reach the supervisor.
exec hpcshard launch "$@"
