#!/bin/bash
# Runs a command to its end, on as many nodes as Slurm can give, with one rank for each GPU:
#   sbatch --nodes=2-4 --gpus-per-node=4 --cpus-per-gpu=8 elastic-gpu.sbatch python train.py
# Ask for GPUs in any way: --gpus-per-node, --gres, --gpus, --gpus-per-task or --ntasks-per-gpu.
# None of them stands below, since Slurm would add it to yours.
# Options for `hpcshard launch` go before the command, and end with --.

#SBATCH --job-name=train
#SBATCH --nodes=1-4
# Come back after a time limit or a preemption, and keep the log.
#SBATCH --requeue
#SBATCH --open-mode=append
# Keep the other nodes when one dies.
#SBATCH --no-kill

# With exec, Slurm's signals reach the supervisor.
exec hpcshard launch --ranks-per-node gpu "$@"
