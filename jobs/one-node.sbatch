#!/bin/bash
# A full fine-tune on one node of 8 GPUs. Name your data in one-node.toml. Then, in the project's folder,
# with hpcopt's environment active:
#   hf download Qwen/Qwen3-8B
#   sbatch --account=ACCOUNT --partition=PARTITION jobs/one-node.sbatch
#SBATCH --job-name=one-node
#SBATCH --nodes=1
# One rank a GPU. --gpus-per-task would hide the node's other GPUs from a rank, and NCCL needs to see them.
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --mem=0
#SBATCH --time=4:00:00
# The run saves and stops by itself before the time is up; the signal is a second line of defence.
#SBATCH --signal=USR1@120
# A requeued job keeps its id, so it would otherwise empty its own log.
#SBATCH --requeue
#SBATCH --output=%x-%j.log
#SBATCH --open-mode=append
# On several nodes add --no-kill, so that the job goes on without one that is lost.

source jobs/requeue.sh || exit
export HF_HUB_OFFLINE=1

# MPICH needs --mpi=pmi2 and Open MPI --mpi=pmix; `hpcopt doctor` says which is yours.
# Without --kill-on-bad-exit, the other ranks would wait for one that has failed.
train_and_requeue runs/one-node \
    srun --mpi="${SLURM_MPI_TYPE:-pmi2}" --cpus-per-task=4 --kill-on-bad-exit=1 \
    hpcopt train --config jobs/one-node.toml
