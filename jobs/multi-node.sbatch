#!/bin/bash
# A full fine-tune of a 32B model on 4 nodes of 8 GPUs.
# one-node.sbatch explains the options and how to submit.
#SBATCH --job-name=multi-node
#SBATCH --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=4 --mem=0 --time=12:00:00
#SBATCH --signal=USR1@120 --requeue --no-kill --output=%x-%j.log --open-mode=append

source jobs/requeue.sh || exit
export HF_HUB_OFFLINE=1

# A minute here finds a bad node, a bad network or a folder that is not shared.
srun --mpi="${SLURM_MPI_TYPE:-pmi2}" --cpus-per-task=4 --kill-on-bad-exit=1 hpcopt doctor --dir . || exit

train_and_requeue runs/multi-node \
    srun --mpi="${SLURM_MPI_TYPE:-pmi2}" --cpus-per-task=4 --kill-on-bad-exit=1 \
    hpcopt train --config jobs/multi-node.toml
