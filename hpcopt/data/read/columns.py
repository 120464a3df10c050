"""Tells from a row's column names what each holds."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from hpcopt.config.groups.data import DataConfig
from hpcopt.data.read.examples import Location, quoted
from hpcopt.data.read.switches import plain_name
from hpcopt.errors import InputError

REMEMBERED_HEADERS = 256
NAMING_SETTINGS = ("text_column", "prompt_column", "completion_column", "chosen_column", "rejected_column")
COLUMN_SETTINGS = (*NAMING_SETTINGS, "ignore_columns", "encoding")
"""All that decides how a file is read. Token files list the values in this order."""

MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask")
NAMES: dict[str, tuple[str, ...]] = {
    "text": ("text",),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "prompt": ("instruction", "prompt", "question", "query", "problem"),
    "input": ("input", "context"),
    "answer": ("completion", "response", "output", "answer"),
    "chosen": ("chosen", "chosen_response", "response_chosen", "preferred_output"),
    "rejected": ("rejected", "rejected_response", "response_rejected", "non_preferred_output"),
    **{name: (name,) for name in ("tools", "functions", "chat_template_kwargs")},
    **{name: (name,) for name in ("input_ids", "labels", "attention_mask", *MASKS)},
    **{name: (name,) for name in ("prompt_ids", "chosen_ids", "rejected_ids")},
}
"""The columns of each role. All of `prompt` and `input` are joined. Of others, the first with a value is read."""

Roles = dict[str, list[str]]
Kind = Literal["ids", "chat", "text"]


class ColumnRoles(NamedTuple):
    roles: Roles
    """The row's own names."""
    plain: dict[str, str]
    """The plain name of each column that the user does not ignore."""
    is_known: bool


class Columns:
    def __init__(
        self,
        settings: DataConfig,
        held_out: bool = False,
        prompts_alone: bool = False,
        reads_all: bool = False,
    ) -> None:
        """`held_out` keeps the rows of test splits, and `prompts_alone` also those that have no answer.

        With `reads_all`, a reward gets the columns that have no role.
        """
        self.reads_all = reads_all or settings.samples
        self.held_out, self.prompts_alone = held_out or prompts_alone, prompts_alone or settings.samples
        self.objective, self.in_pairs = settings.objective, settings.in_pairs
        self.is_marked = settings.is_marked
        self.encoding = settings.encoding
        self.ignored = frozenset(map(plain_name, settings.ignore_columns))
        self.named = _named(settings)
        self._headers: dict[tuple[str, ...], ColumnRoles] = {}

    def are_pairs(self, roles: Roles) -> bool:
        """Whether rows with such columns are read as pairs."""
        return bool(roles.keys() & {"rejected", "rejected_ids"}) if self.is_marked else self.in_pairs

    def kind(self, roles: Roles, has: Callable[[str], bool]) -> Kind | None:
        """Data sets often carry a `text` that was made from their other columns, so that comes after those."""
        if self.are_pairs(roles):
            if "prompt_ids" in roles and has("chosen_ids") and has("rejected_ids"):
                return "ids"
            chosen = has("chosen") if "chosen" in roles else has("answer") or has("messages")
            return "chat" if chosen and has("rejected") else None
        if has("input_ids") or (self.prompts_alone and has("prompt_ids")):
            return "ids"
        asks = "prompt" in roles or "input" in roles
        if has("messages") or (asks and (has("answer") or has("chosen"))):
            return "chat"
        has_prompt = has("prompt") or has("input")
        lacks_answer = has_prompt and ("answer" in roles or "chosen" in roles)
        if has("text") and not lacks_answer:
            return "text"
        return "chat" if has("chosen") or (self.prompts_alone and has_prompt) else None

    def header(self, names: tuple[str, ...], place: Location) -> ColumnRoles:
        if names not in self._headers:
            if len(self._headers) >= REMEMBERED_HEADERS:
                self._headers.clear()
            self._headers[names] = self._match(names, place)
        return self._headers[names]

    def _match(self, names: tuple[str, ...], place: Location) -> ColumnRoles:
        plain = {name: plain_name(name) for name in names if plain_name(name) not in self.ignored}

        def find(option: str) -> list[str]:
            wanted = plain_name(option)
            same = [name for name in names if plain.get(name) == wanted]
            if same[1:]:
                raise place.error(f"the columns {same[0]!r} and {same[1]!r} mean the same. Rename one.")
            return same

        roles: Roles = {}
        for role, option in self.named.items():
            found = [find(option)] if find(option) or role != "prompt" else [*map(find, option.split(","))]
            if all(found):
                roles[role] = [name for [name] in found]
            elif not (self.prompts_alone and role in ("answer", "chosen", "rejected")):
                return ColumnRoles({}, plain, False)
        taken, closed = {name for own in roles.values() for name in own}, _closed_by(self.named)
        for role, options in NAMES.items():
            own = [] if role in closed else [n for option in options for n in find(option) if n not in taken]
            if own:
                roles[role] = own
        return ColumnRoles(roles, plain, self.kind(roles, roles.__contains__) is not None)

    def not_found(self, names: Sequence[str], place: Location) -> InputError:
        found = ", ".join(quoted(name) for name in names[:12]) or "none"
        if self.named and not self.header(tuple(names), place).roles:
            wanted = " and ".join(map(repr, self.named.values()))
            return place.error(f"the flags ask for {wanted}, but the columns are {found}. Name those.")
        if self.is_marked:
            return place.error(
                f"--objective {self.objective} needs a prompt, a completion and a label, but the columns are {found}. "
                "Name the first two with --prompt-column and --completion-column."
            )
        if self.in_pairs:
            return place.error(
                f"--objective {self.objective} needs a pair, but the columns are {found}. Name them with "
                "--prompt-column, --chosen-column and --rejected-column."
            )
        return place.error(
            f"no known kind of row has these columns: {found}. Name them with --text-column, or with "
            "--prompt-column and --completion-column. Known without flags: text; prompt and completion; "
            "question and answer; messages; instruction and output; prompt and chosen; input_ids."
        )


def how_read(settings: DataConfig) -> list[Any]:
    """As JSON holds it."""
    values = (getattr(settings, name) for name in COLUMN_SETTINGS)
    return [sorted(value) if isinstance(value, tuple) else value for value in values]


def _named(settings: DataConfig) -> dict[str, str]:
    """The column that a flag gives each role."""
    roles = "text", "prompt", "chosen" if settings.objective == "dpo" else "answer", "chosen", "rejected"
    flags = zip(roles, NAMING_SETTINGS, strict=True)
    named = {role: getattr(settings, name) for role, name in flags if getattr(settings, name)}
    if "text" in named and len(named) > 1:
        raise InputError("--text-column excludes the flags for other columns.", "Give one kind.")
    if "text" in named and settings.in_pairs:
        raise InputError(f"--objective {settings.objective} trains no plain text.", "Drop --text-column.")
    if settings.completion_column and settings.chosen_column:
        raise InputError("--completion-column and --chosen-column both name the answers.", "Drop one.")
    names = [*named.values(), *set(settings.ignore_columns)]
    for name in named.values():
        if [*map(plain_name, names)].count(plain_name(name)) > 1:
            raise InputError(f"Two flags name the column {name!r}.", "Give each a column of its own.")
    return named


def _closed_by(named: dict[str, str]) -> set[str]:
    """The roles in which no column is looked for, since they would take the place of a named one."""
    if "text" in named:
        return set(NAMES)
    rivals = {"prompt": ["messages"], "answer": ["messages", "chosen"], "chosen": ["answer"], "rejected": []}
    return {closed for role in named for closed in (role, *rivals[role], "text", "input_ids", "prompt_ids")}
