"""Checks before the first step that the checkpoints will fit on the disk."""

from collections.abc import Callable

from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.layout.buffers import format_bytes
from hpcopt.store.checkpoint import list_checkpoints
from hpcopt.store.run_folder import RunFolder


def saves_ahead(settings: Settings, step: int) -> int:
    """At least so many: how often a time between saves will pass is not known."""
    assert settings.max_steps is not None
    (every, seconds), stop = settings.save_interval, settings.stop_after or 0
    last = min(stop, settings.max_steps) if stop > step else settings.max_steps
    if last <= step or not (every or seconds):
        return 0
    return 1 + ((last - 1) // every - step // every if every else 0)


def check_space(
    folder: RunFolder, settings: Settings, step: int, checkpoint_bytes: int, warn: Callable[[str], None]
) -> None:
    free, saves = folder.free_bytes(), saves_ahead(settings, step)
    if free is None or not saves:
        return
    room = f"{folder.path} has {format_bytes(free)} free, and a checkpoint takes {format_bytes(checkpoint_bytes)}"
    if free < checkpoint_bytes:
        raise InputError(f"{room}. Free some space, or use an --output-dir on another disk.")
    if settings.save_interval[1]:
        saves = 2
    if settings.keep_checkpoints:  # An old one is removed only once its successor is whole.
        saves = min(saves, max(1, settings.keep_checkpoints + 1 - len(list_checkpoints(folder.path))))
    if free < saves * checkpoint_bytes:
        warn(
            f"{room}, so the run will fail once it has {free // checkpoint_bytes} more. "
            "Free some space, or keep fewer with --keep-checkpoints or --save-every."
        )
