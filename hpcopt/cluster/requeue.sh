newest_checkpoint() {
    local files=("$1"/checkpoints/step-*.h5)
    echo "${files[-1]}"
}

# train_and_requeue FOLDER COMMAND... runs the training command with its run in FOLDER. It puts the job
# back in the queue if the run stopped early with a new checkpoint, unless the job was cancelled.
train_and_requeue() {
    local run=$1 before status restart ended=
    shift
    before=$(newest_checkpoint "$run")
    # MPICH 5 names its shared memory after job and step, and fails on what a killed forerunner left.
    # A requeued job keeps its id, so empty steps move this one to a number that is new.
    for ((restart = 0; restart < ${SLURM_RESTART_COUNT:-0}; restart++)); do
        srun --mpi=none --nodes=1 --ntasks=1 true
    done
    trap 'ended=yes' TERM # Outlive scancel and preemption, so that the ranks can save.
    "$@" --output-dir "$run" --resume auto
    status=$?
    # The summary decides: once a task has left with 75, srun kills the rest and may report that instead.
    if ((status == 0)) || [[ $(newest_checkpoint "$run") == "$before" ]] ||
        ! grep -qs '^  "status": "stopped"' "$run/summary.json"; then
        return "$status"
    fi
    if [[ -z $ended && $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == *RUNNING* ]]; then
        echo "Requeueing job $SLURM_JOB_ID"
        scontrol requeue "$SLURM_JOB_ID"
    fi
    return 75
}
