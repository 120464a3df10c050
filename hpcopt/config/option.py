"""How a setting is declared, and how it gets its value from layers."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, auto
from functools import cached_property
from typing import Any, NamedTuple, Self


class Origin(IntEnum):
    """The layers, strongest first."""

    FLAG = auto()
    RUN_FILE = auto()
    PLAN = auto()
    """What the user gave when a plan file was made."""
    CHECKPOINT = auto()
    """Or the adapter that a new run goes on with."""
    RECIPE = auto()
    """What --recipe stands for, and what was chosen to suit the data."""
    PLANNER = auto()
    """What a search chose, now or for a plan file."""
    DEFAULT = auto()


class Entry(NamedTuple):
    value: Any
    origin: Origin
    given: bool
    """Whether a user set it, in this command or in the one that left the plan or checkpoint."""


class Resume(Enum):
    """What a resumed run does with a setting. One that is left out comes from the checkpoint, but for `JOB`."""

    FIXED = auto()
    """A change is refused."""
    BY_REPLICAS = auto()
    """Fixed, but its default follows the number of replicas."""
    LOWER = auto()
    """Fixed, but may be lowered once the run has diverged."""
    MOVE = auto()
    """A path. It may change, and its content is compared instead."""
    LENGTH = auto()
    """Giving any of these drops the saved ones."""
    LAYOUT = auto()
    """Kept as long as the grid is."""
    CARRY = auto()
    """Free to change."""
    JOB = auto()
    """Belongs to one job."""


class Need(NamedTuple):
    """Without it a setting would be ignored, and so is refused."""

    words: str
    holds: Callable[[Any], object]


@dataclass(frozen=True)
class Option:
    """A setting's declaration. Reading it from a `Layered` gives its value."""

    default: Any
    """A value, or a function of the other settings and the facts."""
    help: str
    metavar: str | None = None
    bounds: str | None = None
    """An interval such as ``[0, 1)``."""
    default_text: str | None = None
    bare: Any = None
    """The value of the flag when it is given without one."""
    needs: tuple[Need, ...] = ()
    check: Callable[[Any], object] | None = None
    """Given the settings, raises an `InputError` if this one's text cannot be read."""
    resume: Resume | None = None
    """By default, its group's."""
    searched: bool = False
    """Whether the planner may choose it."""
    planned: bool = False
    """Whether a plan's figures rest on it, so that the plan hands it on even if nobody gave it."""
    path: bool = False
    numeric: bool = False
    """Text for which a run file may also write a number or a time."""
    name: str = ""
    group: str = ""

    def __get__(self, owner: "Layered | None", _: type) -> Any:
        if owner is None:
            return self
        if entry := owner.entries.get(self.name):
            value = entry.value
        else:
            value = self.default(owner) if callable(self.default) else self.default
        vars(owner)[self.name] = value  # Hides this descriptor, so that later reads cost nothing.
        return value


@dataclass(frozen=True)
class Facts:
    """What defaults depend on beside other settings. Reading one that needs an unknown fact is a bug."""

    fast_bf16: bool = False
    cores: int = 1
    """A rank's share of its node's."""
    max_positions: int | None = None
    hidden: int = 1
    """The model's width. Until it is known, a default rate is the highest that any model gets."""
    has_experts: bool = False
    attention_targets: tuple[str, ...] = ()
    """The projections of attention, or of what stands in for it, as --lora-targets names them."""
    replicas: int | None = None
    token_ids: tuple[int, ...] = ()
    """What --train-tokens, --grow-vocab and an adapter's own rows came to, ascending."""
    shares_prompts: bool = False
    """Whether training computes a prompt once for all its answers."""
    teacher: Hashable = None
    """Its `ModelSpec`, with the student's vocabulary."""
    shared_vocab: int = 0
    """The first tokens, which mean the same to both."""


@dataclass(frozen=True)
class Layered:
    """Settings never change. Each method returns new ones, whose defaults are worked out as they are read."""

    entries: Mapping[str, Entry] = field(default_factory=dict)
    facts: Facts = Facts()

    def __hash__(self) -> int:
        return hash((frozenset(self.entries.items()), self.facts))

    def origin(self, name: str) -> Origin:
        return self.entries[name].origin if name in self.entries else Origin.DEFAULT

    @cached_property
    def given(self) -> frozenset[str]:
        return frozenset(name for name, entry in self.entries.items() if entry.given)

    def is_open(self, name: str) -> bool:
        return self.origin(name) is Origin.DEFAULT

    def _with(self, entries: Mapping[str, Entry]) -> Self:
        return type(self)({**self.entries, **entries}, self.facts)

    def layered(self, origin: Origin, values: Mapping[str, Any], given: frozenset[str] = frozenset()) -> Self:
        """Adds the values that no stronger layer has set. `given` is for the layers that users do not write."""
        return self._with(
            {
                name: Entry(value, origin, origin <= Origin.PLAN or name in given)
                for name, value in values.items()
                if origin <= self.origin(name)
            }
        )

    def choosing(self, **values: Any) -> Self:
        """The planner's choices. These overrule every layer, since it also tries what the user might change."""
        return self._with({name: Entry(v, Origin.PLANNER, name in self.given) for name, v in values.items()})

    def restating(self, **values: Any) -> Self:
        """The same choices in their final form, such as a path made absolute. Their origins stay."""
        return self._with(
            {name: Entry(v, self.origin(name), name in self.given) for name, v in values.items()}
        )

    def without(self, *names: str) -> Self:
        return replace(self, entries={name: e for name, e in self.entries.items() if name not in names})

    def knowing(self, **facts: Any) -> Self:
        return replace(self, facts=replace(self.facts, **facts))
