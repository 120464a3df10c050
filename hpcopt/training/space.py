"""Checks before the first step that the checkpoints will fit on the disk."""

from collections.abc import Callable

from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.layout.buffers import format_bytes
from hpcopt.store.checkpoint import list_checkpoints
from hpcopt.store.run_folder import RunFolder

# A quota does not show in the free space, and on a shared file system it is what a run meets first.
_MUCH = 1 << 40


def saves_ahead(settings: Settings, step: int, step_seconds: float) -> int:
    """Where a time lies between saves, this is a prediction."""
    assert settings.max_steps is not None
    (every, seconds), stop = settings.save_interval, settings.stop_after or 0
    last = min(stop, settings.max_steps) if stop > step else settings.max_steps
    if last <= step or not (every or seconds):
        return 0
    if every:
        return 1 + (last - 1) // every - step // every
    return min(last - step, 1 + max(1, int((last - step) * step_seconds / seconds)))


def check_space(
    folder: RunFolder,
    settings: Settings,
    step: int,
    checkpoint_bytes: int,
    step_seconds: float,
    warn: Callable[[str], None],
) -> None:
    free, saves = folder.free_bytes(), saves_ahead(settings, step, step_seconds)
    if not saves:
        return
    if settings.keep_checkpoints:  # An old one is removed only once its successor is whole.
        saves = min(saves, max(1, settings.keep_checkpoints + 1 - len(list_checkpoints(folder.path))))
    total, each = saves * checkpoint_bytes, format_bytes(checkpoint_bytes)
    planned = f"The run is planned to keep {saves:,} checkpoints of {each}, or {format_bytes(total)}"
    fewer = "Keep fewer with --keep-checkpoints or --save-every."
    if free is not None and free < checkpoint_bytes:
        raise InputError(
            f"{folder.path} has {format_bytes(free)} free, and a checkpoint takes {each}.",
            "Free some space, or use an --output-dir on another disk.",
        )
    if free is not None and free < total:
        warn(
            f"{planned}. {folder.path} has {format_bytes(free)} free, so it will fail once it has "
            f"{free // checkpoint_bytes} more. {fewer}"
        )
    elif total > _MUCH and not settings.keep_checkpoints:
        warn(f"{planned}, which may pass your quota. {fewer}")
