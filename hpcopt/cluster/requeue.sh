# The ranks get this script's variables, even under --export=NONE.
export SLURM_EXPORT_ENV=ALL
# A job that submits this one leaves its own requests in the environment, where srun would take them for
# this job's. Without them a step gets all that the job has.
unset "${!SLURM_MEM_PER_@}" SLURM_GPUS_PER_TASK SLURM_CPUS_PER_GPU SLURM_NTASKS_PER_GPU
if [[ -n ${SLURM_STEP_ID-} ]]; then
    unset "${!SLURM_CPU_BIND@}" "${!SLURM_MEM_BIND@}" "${!SLURM_PTY_@}" "${!PMI_@}" SLURM_DISTRIBUTION
fi

newest_checkpoint() {
    local files=("$1"/checkpoints/step-*.h5)
    echo "${files[-1]}"
}

# One element of an array has the array's own id, by which Slurm would understand all of them.
this_job() {
    if [[ $SLURM_JOB_ID == "${SLURM_ARRAY_JOB_ID-}" ]]; then
        echo "${SLURM_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    else
        echo "$SLURM_JOB_ID"
    fi
}

# job_field NAME asks squeue, without the filters of the user's environment.
job_field() (
    unset "${!SQUEUE_@}"
    squeue --noheader --jobs="$(this_job)" --Format="$1:9999" | tr -d ' '
)

# if_running COMMAND... fails if the job is being ended. A busy controller may not answer, so it tries for two minutes.
if_running() {
    local pause
    for pause in 0 1 2 4 8 15 30 30 30; do
        sleep "$pause"
        [[ -z $ended ]] || return 1
        case $(job_field State) in
        *RUNNING*) "$@" && return ;;
        "" | SIGNALING | RESIZING) ;;
        *) return 1 ;;
        esac
    done
    echo "Slurm did not let job $(this_job) go on. Submit the script again to resume the run." >&2
    return 1
}

requeue() {
    echo "Requeueing job $(this_job)"
    scontrol requeue "$(this_job)"
}

job_nodes() {
    scontrol show hostnames "$(job_field NodeList)"
}

# small_step OPTIONS... COMMAND... replaces the calling shell by one task a node, beside any other step.
small_step() {
    unset "${!SLURM_GPUS@}"
    exec "${limit[@]}" srun --mpi=none --overlap --mem=0 --gres=none --ntasks-per-node=1 --input=none "$@"
}

# answer NODE... succeeds if each starts a task and reaches the working folder's file system.
answer() (
    local IFS=, limit=(timeout --kill-after=5 30)
    small_step --nodes=$# --ntasks=$# --nodelist="$*" stat --file-system . &>/dev/null
)

# Slurm takes minutes to notice a dead node. If even this one fails the probe, the probe is at fault.
living_nodes() {
    local node all
    mapfile -t all < <(job_nodes)
    if answer "${all[@]}" || ! answer "$SLURMD_NODENAME"; then
        printf '%s\n' "${all[@]}"
    else
        for node in "${all[@]}"; do
            answer "$node" && echo "$node" &
        done | sort --version-sort
    fi
}

# Under --no-kill, Slurm does not requeue a job that loses the node of its script. So another node does:
# the job then lingers without that node, or ends with its script killed by signal 9.
guard_script_node() {
    local ended= left
    trap '' USR1 USR2
    trap 'ended=yes' TERM
    echo ready
    until [[ -n $ended ]]; do
        sleep 30 &
        wait $!
        left=$(job_nodes)
        [[ -n $left ]] && ! grep -qxF "$1" <<<"$left" || continue
        [[ $(job_field State) == RUNNING || $(job_field exit_code) == 9 ]] || continue
        requeue && return
        [[ $(job_field Requeue) != 0 ]] || scancel "$(this_job)" # It would idle until its time is up.
    done
}

# It runs on the last node that is not the script's.
start_guard() {
    local node other= code limit=()
    stop_guard
    for node in "${nodes[@]}"; do
        [[ $node == "$SLURMD_NODENAME" ]] || other=$node
    done
    [[ -n $other ]] || return 0
    code="$(declare -f this_job job_field job_nodes requeue guard_script_node); guard_script_node $SLURMD_NODENAME"
    {
        guard=$!
        # srun has a child that kills the step when srun is killed, and this step must outlive it.
        read -rt 30 && pkill -KILL -P "$guard" || true
    } < <(small_step --nodes=1 --ntasks=1 --nodelist="$other" --job-name=guard bash -c "$code" 2>/dev/null)
}

stop_guard() {
    # It may have ended long ago, and its id be another's.
    [[ -z $guard || $(ps -o ppid= -p "$guard") -ne $$ ]] || kill "$guard" || true
    guard=
}

# one_attempt COMMAND... runs it on the first $used nodes, and sets status and outcome.
one_attempt() {
    local size=() list
    if ((used < all)); then
        list=$(IFS=, && echo "${nodes[*]:0:used}")
        size=(--nodes="$used" --ntasks=$((used * ranks_per_node)) --nodelist="$list")
    fi
    status=0 outcome=
    mkdir -p "$run" && : >"$note" || true
    # A step that lost a node may still hold its share of the others.
    HPCOPT_OUTCOME=$note HPCOPT_ATTEMPT=$attempt SLURM_OVERLAP=1 "$1" "${size[@]}" "${@:2}" || status=$?
    # The ranks' own word decides: once a task has left, srun kills the rest and may report that instead.
    outcome=$(cat "$note" 2>/dev/null) || true
    rm -f "$note"
    case $outcome:$status in
    *:0) outcome=completed ;;
    :2) outcome=refused ;;
    :75) outcome=stopped ;;
    esac
}

has_saved() {
    [[ $(newest_checkpoint "$run") != "$before" ]]
}

# attempts COMMAND... sets outcome to "requeue" if a later job can do better.
attempts() {
    local attempt=0 most=${max_restarts:-3} multiple=${node_multiple:-1} all=${SLURM_JOB_NUM_NODES:-1} nodes=(here) used first
    local ranks_per_node=${SLURM_NTASKS_PER_NODE:-$((${SLURM_NTASKS:-1} / all))}
    ((all == 1)) || mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
    first=$((all < multiple ? all : all / multiple * multiple)) used=$first
    while true; do
        ((most == 0 || ${#nodes[@]} == 1)) || start_guard
        one_attempt "$@"
        case $outcome in
        stopped) if [[ -n $pool ]] || has_saved; then outcome=requeue; fi ;;
        refused) if ((used < first)); then
            echo "The run does not fit on the $used nodes that are left."
            outcome=requeue
        fi ;;
        esac
        [[ -z $outcome ]] && if_running true || return 0
        ((${#nodes[@]} == 1)) || mapfile -t nodes < <(living_nodes)
        ((${#nodes[@]} == all)) || used=$((${#nodes[@]} / multiple * multiple))
        # Fewer nodes may be why it fails, for lack of memory. Only srun can be told which to use.
        if ((${#nodes[@]} < all)) && [[ $used == 0 || $attempt == "$most" || ${1##*/} != srun ]]; then
            echo "The job has ${#nodes[@]} of its nodes left, and cannot go on there."
            outcome=requeue
        elif ((attempt == most)); then
            echo "The step failed with status $status, and no restart is left of $most." \
                "Mend the cause, and submit the script again."
        elif has_saved && [[ $(job_field TimeLeft) == [0-2]:?? ]]; then
            outcome=requeue # Slurm's warning may be past, and a new step would be killed while it starts.
        else
            attempt=$((attempt + 1))
            echo "The step failed with status $status. Restart $attempt of $most, on $used of $all nodes."
            continue
        fi
        return 0
    done
}

# train_and_requeue FOLDER COMMAND... runs the training command with its run in FOLDER, or for an element
# of an array in FOLDER-INDEX. With `--pool FOLDER` in place of FOLDER, it joins that pool.
# After a crash, a hang or a lost node it starts the command again, up to $max_restarts times (3), on a
# multiple of $node_multiple (1) of the nodes that are left. It puts the job back in the queue if those do
# not suffice, or if the run stopped early with a new checkpoint; but not if the job was cancelled.
train_and_requeue() {
    local pool= ended= guard= run flags note before is_new status outcome restart
    if [[ $1 == --pool ]]; then
        pool=yes run=$2 flags=(--pool "$2")
        shift 2
    else
        run=$1
        shift
        # The index may be that of the job which submitted this one.
        if [[ -n ${SLURM_ARRAY_TASK_ID-} && $(job_field ArrayTaskID) != N/A ]]; then
            run+=-$SLURM_ARRAY_TASK_ID
        fi
        flags=(--output-dir "$run" --resume auto)
    fi
    note=$run/.outcome-$SLURM_JOB_ID before=$(newest_checkpoint "$run")
    [[ -e $run ]] && is_new= || is_new=yes
    # MPICH 5 names its shared memory after job and step, and fails on what a forerunner left that was killed
    # while it started. A requeued job keeps its id, so empty steps move this one to another number.
    for ((restart = 0; restart < ${SLURM_RESTART_COUNT:-0}; restart++)); do
        srun --mpi=none --nodes=1 --ntasks=1 true
    done
    trap 'ended=yes' TERM # Outlive scancel and preemption, so that the ranks can save.
    attempts "$@" "${flags[@]}"
    stop_guard
    [[ -z $is_new ]] || rmdir "$run" 2>/dev/null || true # A refusal leaves nothing behind.
    case $outcome in
    completed) return 0 ;;
    requeue) if_running requeue || true; return 75 ;;
    *) return "$status" ;;
    esac
}
