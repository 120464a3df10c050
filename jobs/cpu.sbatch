#!/bin/bash
# A small model on a CPU partition: 2 nodes, each with 4 ranks of 8 cores.
# one-node.sbatch explains the options and how to submit.
#SBATCH --job-name=cpu
#SBATCH --nodes=2 --ntasks-per-node=4 --cpus-per-task=8 --hint=nomultithread --mem=64G --time=8:00:00
#SBATCH --signal=USR1@120 --requeue --no-kill --output=%x-%j.log --open-mode=append

source jobs/requeue.sh || exit
export HF_HUB_OFFLINE=1

train_and_requeue runs/cpu \
    srun --mpi="${SLURM_MPI_TYPE:-pmi2}" --cpus-per-task=8 --kill-on-bad-exit=1 \
    hpcopt train --config jobs/cpu.toml
