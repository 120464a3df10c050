"""What would fail in a job's first second fails on the login node, and not after hours in the queue."""

from contextlib import closing, suppress
from pathlib import Path

from hpcopt.cluster.batch_script import Allocation
from hpcopt.config.groups.model import TINY
from hpcopt.config.recipes import check_has_data, left_to_data, pretrains
from hpcopt.config.settings import Settings
from hpcopt.data.batches.corpus import longest_row, opens_quickly
from hpcopt.data.read.columns import Columns
from hpcopt.data.read.examples import Tally
from hpcopt.data.read.reader import ExampleReader
from hpcopt.data.read.slices import divide, size_of
from hpcopt.data.read.sources import PACKED, find_files, named_format
from hpcopt.data.tokens.token_file import contents_at, is_hdf5, is_prepared
from hpcopt.engine.sizing import make_job
from hpcopt.errors import DamagedFileError, InputError
from hpcopt.families.presets import BYTE_VOCAB
from hpcopt.layout.buffers import format_bytes
from hpcopt.layout.job import Job
from hpcopt.plan.search.data_defaults import fitting_length, sized_to_data
from hpcopt.store.checkpoint import Checkpoint, list_checkpoints
from hpcopt.store.run_folder import holds_pool
from hpcopt.store.start import find_start, tokenizer_for
from hpcopt.store.teacher import with_teacher
from hpcopt.system.console import Warn
from hpcopt.training.setup.resume import with_earlier_jobs

_TEXT_BYTES_A_CORE_SECOND = 2e6
"""About what benchmarks/corpora.py measures with SmolLM2's tokenizer."""
_BYTES_A_TOKEN = 4
_PACKED_TEXT_GROWS = 3
_WORTH_PREPARING_SECONDS = 600
_MANY_EPOCHS = 10


def check_kind(folder: Path, is_pool: bool) -> None:
    """Of a folder that holds a run."""
    if holds_pool(folder) and not is_pool:
        raise InputError(f"{folder} holds a pool.", f"Join it with --pool {folder}, or use another folder.")
    if is_pool and not holds_pool(folder):
        raise InputError(f"{folder} holds a run that is no pool.", "Give --pool another folder.")


def check_resumes(settings: Settings, folder: Path, ranks: int) -> None:
    """Refuses settings that contradict the folder's run. The job passes over a damaged checkpoint by itself."""
    for path in list_checkpoints(folder)[-1:]:
        with suppress(DamagedFileError), closing(Checkpoint(path)) as checkpoint:
            with_earlier_jobs(settings, folder, checkpoint, ranks, lambda _: None)
            length = checkpoint.settings.max_steps
            if settings.pool and not settings.epochs and settings.max_steps not in (None, length):
                raise InputError(
                    f"--max-steps is {settings.max_steps:,}, and the pool in {folder} has {length:,}.",
                    "Drop it.",
                )


def fetch_and_check(settings: Settings, allocation: Allocation, is_new: bool, warn: Warn) -> None:
    if is_new:
        check_has_data(settings)
    source = find_start(settings).source
    # Which device the job finds changes no refusal.
    cpu = with_teacher(settings, source, weights=True).restating(device="cpu")
    job = make_job(source.spec, cpu, allocation.ranks, allocation.ranks_per_node)
    if allocation.most_nodes > allocation.nodes:
        _check_most_nodes(job, cpu, allocation, is_new, warn)
    entries = [(entry,) for entry in settings.data] if settings.data_weights else [settings.data]
    *trained, held_out = (find_files(names, Tally()) for names in (*entries, settings.eval_data))
    texts = [files for files in (*trained, held_out) if files and not is_prepared(files[0])]
    if not settings.from_scratch and source.name != TINY:
        find_start(settings, weights=True)
    tokenizer_for(source, settings)
    if not any(settings.save_interval):
        warn("with --save-every 0, a job that meets its time limit keeps nothing and is not requeued.")
    if not is_new:  # A run goes on from its own token file.
        return
    for files in texts:
        next(iter(ExampleReader(files[:1], Columns(settings), Tally())), None)
    _check_prepared(job, trained, held_out)
    _warn_of_tokenising(texts, settings, allocation, warn)
    if source.name == TINY:
        return
    in_bytes = source.reads_bytes(settings.from_scratch)
    if in_bytes and source.spec.vocab > 2 * BYTE_VOCAB and (texts or not settings.data):
        warn(
            f"{source.name} has no tokenizer, so text is read as bytes, and only {BYTE_VOCAB} of its "
            f"{source.spec.vocab:,} tokens are ever used. Name one with --tokenizer."
        )
    if not settings.data:
        warn("no --data is given, so the job will train on the built-in text.")
    elif pretrains(settings) and settings.max_steps and not (settings.epochs or settings.branch):
        sizes = job.settings
        wanted = settings.max_steps * sizes.global_batch_size * sizes.sequence_tokens
        _warn_of_epochs(wanted, [file for files in trained for file in files], in_bytes, warn)


def _check_most_nodes(job: Job, asked: Settings, allocation: Allocation, is_new: bool, warn: Warn) -> None:
    each = allocation.ranks_per_node
    widest = make_job(job.spec, asked, allocation.most_nodes * each, each)
    if is_new and widest.settings.global_batch_size != job.settings.global_batch_size:
        warn(
            f"the default batch differs between {allocation.nodes} and {allocation.most_nodes} nodes, and the run "
            "keeps the one of its first job. Give --global-batch-size."
        )


def _check_prepared(job: Job, trained: list[list[Path]], held_out: list[Path]) -> None:
    """Sizes the run as the job will. Of files that the job must first join, only the rows' lengths are known."""
    settings, sources = job.settings, [*trained, held_out] if held_out else trained
    quick = [file for files in sources for file in files if is_hdf5(file) and opens_quickly(settings, file)]
    if sources == [[file] for file in quick]:
        sized_to_data(job, quick[: len(trained)], held_out[0] if held_out else None)
    elif "seq_len" in left_to_data(settings):
        fitting_length(longest_row(quick, with_text=False), job.spec.max_positions)


def _growth(file: Path) -> int:
    return _PACKED_TEXT_GROWS if PACKED.search(file.name) or named_format(file) == "Parquet" else 1


def _tokens_in(file: Path, in_bytes: bool) -> float:
    """Counted only where the file says it. Another program's token file is judged like text, by its size."""
    if is_hdf5(file):
        return contents_at(file).tokens
    return file.stat().st_size * _growth(file) / (1 if in_bytes else _BYTES_A_TOKEN)


def _warn_of_epochs(wanted: int, files: list[Path], in_bytes: bool, warn: Warn) -> None:
    tokens = max(1.0, sum(_tokens_in(file, in_bytes) for file in files))
    if wanted > _MANY_EPOCHS * tokens:
        warn(
            f"the run's steps hold up to {wanted:,} tokens and --data has about {tokens:,.0f}, which makes up to "
            f"{wanted / tokens:,.0f} epochs. Give more data or fewer --max-steps."
        )


def _warn_of_tokenising(
    texts: list[list[Path]], settings: Settings, allocation: Allocation, warn: Warn
) -> None:
    seconds, stored = 0.0, 0
    for files in texts:
        sizes = [size_of(unit) for unit in divide(files, Columns(settings))[0]]
        slowest = max(*sizes, sum(sizes) / allocation.ranks)
        seconds += slowest * _growth(files[0]) / (allocation.cpus_per_task * _TEXT_BYTES_A_CORE_SECOND)
        stored += sum(sizes)
    if seconds > _WORTH_PREPARING_SECONDS:
        idle = " in which its GPUs idle" if allocation.gpus_per_node else ""
        warn(
            f"the job will first tokenise {format_bytes(stored)} of data, for about {seconds / 60:,.0f} minutes"
            f"{idle}, and is not requeued if its time ends then. "
            "Run `hpcopt prepare` first, under srun or as a job array with --shard, and give its file to --data."
        )
