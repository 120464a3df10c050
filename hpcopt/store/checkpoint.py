"""The checkpoint format, and reading it. Tensors are whole and fp32, whatever layout wrote them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np

from hpcopt.config.settings import Settings
from hpcopt.engine.state import Values
from hpcopt.errors import DamagedFileError, DivergenceError, InputError
from hpcopt.families.hf_config import read_spec
from hpcopt.hdf5.checksum import MODULUS, checksum
from hpcopt.hdf5.reader import open_file, read_json, reporting_damage
from hpcopt.layout.sharding import tensor_table
from hpcopt.layout.spans import Box, box_slices
from hpcopt.layout.state import MODEL
from hpcopt.layout.tensors import Tensor, Tuning
from hpcopt.store.hf.merged import bands
from hpcopt.strategy.choice import strategy_of

KIND = "hpcopt checkpoint"
FORMAT_VERSION = 4
REFERENCE = "reference/log_probabilities"


@dataclass(frozen=True)
class RunState:
    """Everything in a checkpoint that is not a tensor; stored as JSON in `/state`.

    A new field needs a default, for the checkpoints that lack it.
    """

    step: int
    sequences: int
    """Taken from the data so far."""
    settings: dict[str, Any]
    config: dict[str, Any]
    """The model's config.json."""
    layout: dict[str, int]
    base_fingerprint: str | None
    """Of the frozen weights, which are not stored."""
    data_fingerprint: str
    data_sources: dict[str, str]
    optimizers: list[dict[str, Any]]
    """Update counts and loss scales: one entry under sync, and otherwise one for each replica."""
    strategy: dict[str, Any]
    progress: dict[str, Any]
    revision: str | None = None
    """The hub's commit of the model."""
    ahead: list[dict[str, Any]] = field(default_factory=list)
    """The results of the shares of later steps that faster replicas had done when the run stopped."""
    fallback: tuple[int, float] | None = None
    """The step of the checkpoint to go back to if the run diverges, and its excess loss."""
    date: str | None = None
    """What the chat template took for now when the data was tokenised."""
    source_epochs: dict[str, float] = field(default_factory=dict)
    """How far each source has been read, by its fingerprint."""
    source_offsets: list[int] = field(default_factory=list)
    """`Mixture.offsets`, so that a branch goes on where its parent stood."""


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}.h5"


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    found = (path for path in (run / "checkpoints").glob("step-*.h5") if re.fullmatch(r"step-\d+", path.stem))
    return sorted(found, key=step_of)


def step_of(path: Path) -> int:
    return int(path.stem.removeprefix("step-"))


def require_finite(dataset: str, values: Values) -> None:
    """A finite gradient can still overflow a weight or a moment."""
    if not np.isfinite(values).all():
        raise DivergenceError(f"/{dataset} is no longer finite, so no checkpoint was saved.")


class _Stored:
    def __init__(self, checkpoint: "Checkpoint", group: str) -> None:
        self._checkpoint, self._group = checkpoint, group

    def read(self, tensor: Tensor, box: Box) -> Values:
        return self._checkpoint.read(f"{self._group}/{tensor.name}", box)


class VerifiedOnExit:
    """The model's tensors, for a reader whose work counts only once it has ended. It spares a second reading."""

    def __init__(self, checkpoint: "Checkpoint") -> None:
        self._checkpoint, self._sums = checkpoint, dict[tuple[str, Box], int]()

    def read(self, tensor: Tensor, box: Box) -> Values:
        name = f"{MODEL}/{tensor.name}"
        values, self._sums[name, box] = self._checkpoint.read_with_checksum(name, box)
        return values

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure in (None, InputError):  # Damage may be why the reader refused a value.
            self._checkpoint.verify_model(self._sums)


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._dataset = lru_cache(1)(lambda name: self._file[name])  # Opening costs as much as a small read.
        self._file = open_file(path, KIND, FORMAT_VERSION)
        try:
            stored = read_json(self._file, "state")
            self.state = RunState(**{f.name: stored[f.name] for f in fields(RunState) if f.name in stored})
            self.checksums: Mapping[str, int] = {
                name: int(value, 16) for name, value in read_json(self._file, "checksums").items()
            }
            self.settings = Settings.from_json(self.state.settings)
            self.spec = read_spec(self.state.config, str(path))
        except BaseException:
            self.close()
            raise
        self.format_version = int(self._file.attrs["format_version"])
        self.table = tensor_table(self.spec, Tuning.of(self.settings))

    @property
    def steps_past_centre(self) -> int:
        """Local steps since the last exchange, which only the replicas hold."""
        settings, step = self.settings, self.state.step
        return 0 if step == settings.max_steps else strategy_of(settings).steps_past_centre(settings, step)

    def tokenizer_files(self) -> dict[str, str]:
        return dict(read_json(self._file, "tokenizer"))

    def reference(self) -> Values:
        """Of a run whose objective has one."""
        with reporting_damage(self.path):
            return np.asarray(self._file[REFERENCE], np.float32)

    def source(self, group: str = MODEL) -> _Stored:
        """The trained tensors under a group. `/model` is the centre where the strategy has one."""
        return _Stored(self, group)

    def read(self, dataset: str, box: Box) -> Values:
        with reporting_damage(self.path):
            return np.asarray(self._dataset(dataset)[box_slices(box)], np.float32)

    def read_with_checksum(self, dataset: str, box: Box) -> tuple[Values, int]:
        values = self.read(dataset, box)
        with reporting_damage(self.path):  # It may not have the shape that it should.
            return values, checksum(values, box)

    def check(self, dataset: str, total: int) -> None:
        """`total` is the sum of the checksums of all its boxes."""
        if total % MODULUS != self.checksums.get(dataset):
            raise DamagedFileError(
                f"{self.path} is damaged: /{dataset} fails its checksum.",
                "Use an earlier checkpoint or another copy.",
            )

    def verify(
        self,
        datasets: Iterable[str] | None = None,
        tokenizer: bool = True,
        known: Mapping[tuple[str, Box], int] = {},
    ) -> None:
        """Reads them a piece at a time, except for the boxes whose checksums are `known`; by default all of them."""
        if tokenizer:
            self.tokenizer_files()
        for name in self.checksums if datasets is None else datasets:
            with reporting_damage(self.path):
                boxes = bands(self._dataset(name).shape)
            sums = (known.get((name, box)) or self.read_with_checksum(name, box)[1] for box in boxes)
            self.check(name, sum(sums))

    def verify_model(self, known: Mapping[tuple[str, Box], int] = {}) -> None:
        names = (f"{MODEL}/{tensor.name}" for block in self.table.trained for tensor in block.tensors)
        self.verify(names, tokenizer=False, known=known)

    def close(self) -> None:
        self._file.close()
