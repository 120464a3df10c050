"""Sets a run up. Every check comes before the first step, and a refusal leaves no file behind."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from hpcopt.backend.base import Backend
from hpcopt.backend.cpu.library import is_compiled
from hpcopt.comm.group import Group
from hpcopt.comm.ranks import Ranks
from hpcopt.config.groups.model import TINY
from hpcopt.config.option import Origin
from hpcopt.config.recipes import check_has_data, left_to_data
from hpcopt.config.rules import check_settings
from hpcopt.config.settings import OPTIONS, Settings
from hpcopt.data.batches.corpus import Corpus, RunData, index_corpus, open_corpus
from hpcopt.data.rewards import Rewards, located
from hpcopt.engine.declare import declare
from hpcopt.engine.device import check_free_memory, open_device, start_backend
from hpcopt.engine.engine import Engine
from hpcopt.engine.memory import Memory
from hpcopt.engine.readers import Readers
from hpcopt.engine.runner import Reader
from hpcopt.engine.sizing import with_length
from hpcopt.engine.teacher import Teacher
from hpcopt.errors import DamagedFileError, InputError
from hpcopt.inference.prompts import Policy
from hpcopt.layout.batch import TokenSequence
from hpcopt.layout.buffers import counted
from hpcopt.layout.job import Job, RankSpec
from hpcopt.layout.spans import Span
from hpcopt.model.moe.expert_settings import describe_experts
from hpcopt.plan.output.command import flag_words, switches_in_use, with_absolute_paths
from hpcopt.plan.output.figures import Figures
from hpcopt.plan.output.text import describe_fit
from hpcopt.plan.search.data_defaults import held_out_rows, sized_to_prompts, with_evaluations
from hpcopt.store import restoring
from hpcopt.store.checkpoint import Checkpoint, RunState
from hpcopt.store.end_of_turn import ending_in_stop_token
from hpcopt.store.hf.source import ModelSource
from hpcopt.store.hf.weights import base_weights
from hpcopt.store.kept_tokenizer import files_to_keep
from hpcopt.store.plan_file import write_plan
from hpcopt.store.run_folder import PLAN, RunFolder, holds_run
from hpcopt.store.start import (
    Start,
    find_start,
    for_new_run,
    resumed_source,
    resuming_adapter,
    tokenizer_for,
)
from hpcopt.store.teacher import with_teacher
from hpcopt.strategy.advice import describe_strategy
from hpcopt.strategy.choice import strategy_of
from hpcopt.system.console import Display, Warn
from hpcopt.system.watchdog import Watchdog
from hpcopt.training.setup import branch, planning, resume
from hpcopt.training.setup.planning import Plan, Planned
from hpcopt.training.setup.prompt_data import PromptData, Task, held_out_task
from hpcopt.training.setup.reference import compute_reference, inherited_reference
from hpcopt.training.setup.teacher import load_teacher
from hpcopt.training.setup.tokenising import TokenFiles, remove_if_refused, tokenise
from hpcopt.training.setup.warnings import setup_warnings


@dataclass(frozen=True)
class Resumed:
    """The checkpoint that a run goes on from."""

    path: Path
    state: RunState
    steps_past_centre: int
    keeps_replicas: bool


@dataclass(frozen=True)
class Session:
    engine: Engine
    source: ModelSource
    corpus: RunData
    sequences: int
    """In the whole run."""
    path: Path
    folder: RunFolder | None
    """On rank 0."""
    tokenizer_files: dict[str, str]
    base_fingerprint: str | None
    resumed: Resumed | None
    display: Display
    watchdog: Watchdog
    plan_figures: Figures
    task: Task | None
    """Where the run answers prompts."""
    rewards: Rewards | None
    """On rank 0."""

    @property
    def job(self) -> Job:
        return self.engine.part.job

    @property
    def first_step(self) -> int:
        """The step after which this job begins."""
        return self.resumed.state.step if self.resumed else 0

    def sequences_of(self, step: int) -> Span:
        settings = self.job.settings
        short = shortfall(settings, self.resumed.state if self.resumed else None)
        whole = Span(step - 1, step).scaled(settings.global_batch_size).shifted(-short)
        return whole.overlap(Span(0, self.sequences))

    def beating(self, read: Reader) -> Reader:
        """Every micro-batch counts as progress, however long the step or the evaluation takes."""

        def read_and_beat(index: int) -> TokenSequence:
            self.watchdog.beat()
            return read(index)

        return read_and_beat

    def in_folder(self, work: Callable[[RunFolder], None]) -> None:
        """Rank 0 does the work, and all share its failure."""
        with self.engine.ranks.world.agreed():
            if self.folder:
                work(self.folder)

    def write_plan(self) -> None:
        write_plan(self.path / PLAN, self.job, self.source.config, self.engine.ranks.world, self.plan_figures)

    def restore_folder(self) -> bool:
        """Collective. Makes the run folder again if it is gone, and returns whether it was."""
        if was_gone := self.engine.ranks.world.once(lambda: bool(self.folder and self.folder.restore())):
            self.write_plan()
        return was_gone


def shortfall(settings: Settings, resumed: RunState | None) -> int:
    return resumed.step * settings.global_batch_size - resumed.sequences if resumed else 0


@contextmanager
def open_session(settings: Settings, world: Group, display: Display) -> Iterator[Session]:
    """A checkpoint is checked as it is loaded. If it fails, the set-up begins again, and looks for a whole one."""
    passing_over, session = cache(display.warn), None
    with ExitStack() as stack:
        with suppress(_LoadedDamage):
            session = _Setup(world, display, stack, passing_over, verify=False).open(settings)
        if session is None:
            stack.close()
            gc.collect()  # There is no room for two engines.
            session = _Setup(world, display, stack, passing_over, verify=True).open(settings)
        yield session


class _LoadedDamage(Exception):
    """On all ranks."""


def _tiny_from_scratch(settings: Settings) -> Settings:
    return settings.restating(from_scratch=True) if settings.model.lower() == TINY else settings


class _Setup:
    def __init__(
        self, world: Group, display: Display, stack: ExitStack, passing_over: Warn, verify: bool
    ) -> None:
        self._world, self._display, self._stack = world, display, stack
        self._passing_over, self._verify = passing_over, verify
        self._checkpoint: Checkpoint | None = None
        self._parent: Checkpoint | None = None
        """The checkpoint again, if this is the first job of a --branch."""

    @property
    def _is_new(self) -> bool:
        """Whether this job settles the defaults that follow the data."""
        return self._checkpoint is None or self._parent is not None

    def open(self, settings: Settings) -> Session:
        world, stack = self._world, self._stack
        node = world.split_by_node()
        settings = planning.take_plan(settings, world, self._display.warn)
        path, folder, watchdog = stack.enter_context(resume.lock_folder(settings, world))
        settings = self._resolve(settings.restating(output_dir=str(path.absolute())), path, folder)
        start = world.once(lambda: self._find_start(settings))
        source, asked = start.source, start.settings.restating(reward=tuple(map(located, settings.reward)))
        settings = world.once(lambda: with_teacher(asked, source, weights=True))
        backend, settings, reason = open_device(settings, world, node)
        plan = partial(planning.plan_run, source.spec, backend=backend, world=world, node=node)
        # A run that cannot fit is refused before its data is tokenised, on which the batch then depends.
        saved, planned = self._checkpoint, plan(settings)
        remove_if_refused(folder, stack)
        with world.agreed():  # A fault in their file shows before any work on the data.
            rewards = Rewards(settings.reward) if world.rank == 0 and settings.reward else None
        corpus: RunData
        if settings.samples:
            planned, corpus, tokenizer_files = self._with_prompts(settings, start, plan)
            state = saved.state if saved else None
        else:
            files, tokenizer_files = tokenise(planned.job.settings, start, saved, path, world, self._display)
            planned = self._sized(planned, settings, start, files, path, plan)
            corpus, state = self._open_corpus(planned.job, files, tokenizer_files, path)
            corpus.train = ending_in_stop_token(corpus.train, source, planned.job.settings)
        job, figures, warnings = planned
        ranks = Ranks.arrange(world, node, job.grid, job.group_ranks, job.spec.kv_heads, job.grad_sync_size)
        job, sequences = self._with_length(job, corpus, state)
        task = self._task(job.settings, source, corpus)
        self._describe(job, start, corpus, sequences, backend, reason, figures)
        if task and not job.settings.samples:
            self._display.say(f"Rewards score the answers to {counted(len(task.prompts), 'held-out prompt')}")
        for warning in warnings:
            self._display.warn(warning)
        engine = self._build(RankSpec(job, ranks.position), ranks, node, backend)
        node.free()
        fingerprint = self._load(engine, start)
        with world.agreed():
            known = inherited_reference(job.settings, corpus, saved) if isinstance(corpus, Corpus) else None
        if saved:
            saved.close()
        for line in self._describe_going_on(job, corpus):
            self._display.say(line)
        if engine.objective.reference_width:
            assert isinstance(corpus, Corpus) and known is not None
            corpus.set_reference(compute_reference(engine, corpus, self._display, watchdog.beat, known))
        planning.return_freed_memory()
        resumed = None
        if saved and state:
            keeps_replicas = restoring.keeps_replicas(job, saved)
            resumed = Resumed(saved.path, state, saved.steps_past_centre, keeps_replicas)
        return Session(
            engine,
            source,
            corpus,
            sequences,
            path,
            folder,
            tokenizer_files,
            fingerprint,
            resumed,
            self._display,
            watchdog,
            figures,
            task,
            rewards,
        )

    def _task(self, settings: Settings, source: ModelSource, data: RunData) -> Task | None:
        if isinstance(data, PromptData):
            return Task(data.policy, data.held_out.rows)
        if not settings.reward:
            return None
        return self._world.once(lambda: held_out_task(source, settings, data))

    def _sized(
        self, planned: Planned, settings: Settings, start: Start, files: TokenFiles, path: Path, plan: Plan
    ) -> Planned:
        """Plans again where the tokens change what was open."""
        world = self._world
        if self._parent:
            world.once(lambda: start.check_branch_markers(files.sources))
        if start.chosen.if_used:
            settings = settings.knowing(token_ids=world.once(lambda: start.token_ids_for(files.sources)))
            planned = plan(settings)
        job = planned.job
        if self._is_new and (sizes := world.once(lambda: branch.sizes_for(job, self._parent, *files, path))):
            planned = planning.plan_resized(job, settings, sizes, plan)
            index_corpus(world, planned.job.settings, job.spec.vocab, *files, path, self._display.say)
        return planned

    def _with_prompts(
        self, settings: Settings, start: Start, plan: Plan
    ) -> tuple[Planned, PromptData, dict[str, str]]:
        """Also gives the tokenizer's files that checkpoints keep."""
        source, saved = start.source, self._checkpoint

        def read() -> tuple[Settings, PromptData, dict[str, str]]:
            tokenizer = tokenizer_for(source, settings)
            tokenizer.keep_date(saved.state.date if saved else None)
            data = PromptData(Policy(source.name, source.spec, tokenizer), settings)
            sized = settings
            if saved:
                resume.check_same_data(data, saved)
            else:
                sizes = sized_to_prompts(settings, len(data.train), data.longest, source.spec.max_positions)
                sized = sized.layered(Origin.RECIPE, sizes)
            if not settings.eval_data:
                data.hold_out(sized.val_split)
            if start.chosen.if_used:
                sized = sized.knowing(token_ids=start.token_ids_for([]))
            kept = files_to_keep(tokenizer, source, [])
            return sized, data, kept or (tokenizer.files() if data.has_text else {})

        sized, data, kept = self._world.once(read)
        return plan(sized), data, kept

    def _resolve(self, settings: Settings, path: Path, folder: RunFolder | None) -> Settings:
        world, warn = self._world, self._display.warn
        self._checkpoint = checkpoint = resume.find_checkpoint(
            settings, path, world, self._passing_over, self._verify
        )
        if checkpoint:
            self._stack.callback(checkpoint.close)

        def resolve() -> tuple[Settings, bool]:
            if folder and not holds_run(path):
                # Until a branch has a plan file, a bare --resume auto could only go on with its parent's settings.
                folder.record_origin(checkpoint.path if checkpoint and not settings.branch else None)
            asked = resuming_adapter(settings, checkpoint) if checkpoint else settings
            asked = _tiny_from_scratch(asked) if "model" in asked.given else asked
            branched = resume.as_branch(asked, path, checkpoint, world.size) if checkpoint else None
            resolved = branched or resume.with_earlier_jobs(asked, path, checkpoint, world.size, warn)
            resolved = _tiny_from_scratch(resolved if checkpoint else for_new_run(resolved))
            check_settings(resolved)
            return resolved, branched is not None

        resolved, branches = world.once(resolve)
        self._parent = checkpoint if branches else None
        return resolved

    def _find_start(self, settings: Settings) -> Start:
        """A resumed full fine-tune needs nothing of the weights that it started from."""
        if (saved := self._checkpoint) is None:
            start = find_start(settings, weights=True)
            check_has_data(settings)
            return start
        source = resumed_source(settings, saved)
        if not (self._parent and branch.moves_positions(source.spec, saved)):
            resume.check_same_model(source.spec, source.name, saved)
        base = None if settings.method == "full" else base_weights(source, settings)
        return Start(source, settings.restating(model=source.name), base)

    def _open_corpus(
        self, job: Job, files: TokenFiles, tokenizer_files: dict[str, str], path: Path
    ) -> tuple[Corpus, RunState | None]:
        """Also gives the state that the run goes on from."""
        saved, parent, settings = self._checkpoint, self._parent, job.settings
        with self._world.agreed():
            corpus = open_corpus(settings, job.spec.vocab, *files, spare=path)
            self._stack.callback(corpus.close)
            if parent:
                branch.check_same_tokenizer(tokenizer_files, parent)
                branch.check_cuts_nothing(job, corpus)
            elif saved:
                resume.check_same_data(corpus, saved)
        state = branch.first_state(settings, corpus, parent) if parent else saved.state if saved else None
        if state and corpus.mixture:
            corpus.mixture.offsets = state.source_offsets
        return corpus, state

    def _with_length(self, job: Job, corpus: RunData, resumed: RunState | None) -> tuple[Job, int]:
        settings, sequences = with_length(job.settings, len(corpus.train), shortfall(job.settings, resumed))
        with self._world.agreed():
            if self._parent:
                settings = branch.with_decay(settings, self._parent)
            if resumed and sequences < resumed.sequences:
                raise InputError(
                    f"The run would end at step {settings.max_steps}, and its checkpoint is at step "
                    f"{resumed.step}. Raise --max-steps or --epochs, or drop them."
                )
            saved = self._checkpoint
            if saved and saved.state.step == settings.max_steps:
                resume.check_may_end(saved)
        if self._is_new:
            settings = with_evaluations(settings, held_out_rows(corpus), resumed.step if resumed else 0)
        return replace(job, settings=with_absolute_paths(settings)), sequences

    def _describe(
        self,
        job: Job,
        start: Start,
        corpus: RunData,
        sequences: int,
        backend: Backend,
        reason: str,
        figures: Figures,
    ) -> None:
        if not self._display.loud:
            return
        s, grid, say, source = job.settings, job.grid, self._display.say, start.source
        adapters = f"; {s.method} trains {job.whole_table.trained_parameters:,} at rank {s.lora_rank}"
        trained = "" if s.method == "full" else adapters
        origin = ", from scratch" if s.from_scratch else ""
        say(f"Model: {source.name}, {job.spec.parameters:,} parameters{origin}{trained}")
        for line in (*describe_experts(job), *start.describe(s)):
            say(f"  {line}")
        if source.name != TINY and source.reads_bytes(s.from_scratch):
            say("  it has no tokenizer.json, so text is read as bytes")
        if s.teacher and job.teacher:
            say(f"Teacher: {s.teacher}, {job.teacher.spec.parameters:,} parameters")
        for line in corpus.describe(sequences):
            say(line)
        threads = f", {counted(s.threads, 'thread')} a rank" if backend.on_host else ""
        say(f"Device: {backend.description} ({reason}), {s.precision}{threads}")
        say(f"Layout: {grid}, {describe_strategy(s, grid.dp)}")
        if switches := switches_in_use(s):
            say(f"  with {switches}")
        say(describe_fit(figures))
        batch = counted(s.global_batch_size, s.batch_entry)
        batch += f" x {counted(s.num_generations, 'answer')}" if s.samples else ""
        say(
            f"Schedule: {counted(s.max_steps or 0, 'step')}; global batch {batch} of {s.seq_len:,} tokens, "
            f"micro-batch {s.micro_batch_size}; {s.optimizer}, learning rate {s.learning_rate:g} ({s.lr_schedule})"
        )
        chosen = {name for name in OPTIONS if s.origin(name) is Origin.RECIPE}
        chosen |= left_to_data(s) & {"seq_len", "global_batch_size"}
        if words := " ".join(flag_words(s, (name for name in OPTIONS if name in chosen))):
            say(f"Recipe {s.recipe}: {words}" if s.recipe else f"Chosen for this data: {words}")
        unusual = setup_warnings(job, source.name, len(corpus.held_out))
        for text in (*strategy_of(s).warnings(s, job.sync_groups), *unusual):
            self._display.warn(text)

    def _describe_going_on(self, job: Job, corpus: RunData) -> Iterator[str]:
        if not (saved := self._checkpoint) or job.settings.pool:
            return
        if self._parent and isinstance(corpus, Corpus):
            yield from branch.describe_branch(job, corpus, saved)
        else:
            yield f"Resuming after step {saved.state.step} from {saved.path}"
        yield from restoring.describe_restart(job, saved)

    def _build(self, part: RankSpec, ranks: Ranks, node: Group, backend: Backend) -> Engine:
        with self._world.agreed():
            memory = self._stack.enter_context(closing(Memory(part.job, declare(part), backend)))
        if backend.on_host and self._display.loud and not is_compiled():
            self._display.say("Compiling the kernels for this processor, once")
        start = partial(start_backend, world=self._world, node=node, warn=self._display.warn)
        start(backend, part, memory)
        teacher = Teacher(part.teacher, ranks, backend, memory, start) if part.teacher else None
        engine = Engine(part, ranks, backend, memory, teacher)
        check_free_memory(backend, part, memory, self._world, self._display.warn)
        return engine

    def _load(self, engine: Engine, start: Start) -> str | None:
        """Returns the fingerprint of the frozen weights."""
        world, checkpoint, job = self._world, self._checkpoint, engine.part.job
        adapts, readers = job.settings.method != "full", Readers(world, world)
        frozen = engine.state.load_frozen(start.base, readers) if start.base and adapts else 0
        fingerprint = engine.fingerprint(frozen) if adapts else None
        with world.agreed():
            if checkpoint:
                resume.check_same_base(fingerprint, start.source.name, checkpoint)
            else:
                start.check_base(fingerprint)
        if checkpoint:
            self._restore(engine, checkpoint)
        else:
            assert start.first
            engine.state.load_weights(start.first, readers)
        load_teacher(engine, start)
        engine.strategy.start(checkpoint.state.step if checkpoint else 0, fresh_centre=checkpoint is None)
        return fingerprint

    def _restore(self, engine: Engine, checkpoint: Checkpoint) -> None:
        try:
            restoring.restore(engine, checkpoint)
        except DamagedFileError:
            if self._verify:
                raise
            engine.close()
            engine.ranks.free()
            raise _LoadedDamage from None
