"""Checks before the first step that the checkpoints will fit on the disk."""

from collections.abc import Callable

from hpcopt.config.settings import Settings
from hpcopt.errors import InputError
from hpcopt.layout.buffers import format_bytes
from hpcopt.plan.saves import KEEP_FEWER, describe_saves, quota_warning, saves_ahead
from hpcopt.store.checkpoint import list_checkpoints
from hpcopt.store.run_folder import RunFolder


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
        most = settings.keep_checkpoints + 1 + settings.keep_best
        saves = min(saves, max(1, most - len(list_checkpoints(folder.path))))
    if free is not None and free < checkpoint_bytes:
        raise InputError(
            f"{folder.path} has {format_bytes(free)} free, and a checkpoint takes {format_bytes(checkpoint_bytes)}.",
            "Free some space, or use an --output-dir on another disk.",
        )
    if free is not None and free < saves * checkpoint_bytes:
        warn(
            f"{describe_saves(saves, checkpoint_bytes)}. {folder.path} has {format_bytes(free)} free, so it "
            f"will fail once it has {free // checkpoint_bytes} more. {KEEP_FEWER}"
        )
    elif warning := quota_warning(settings, saves, checkpoint_bytes):
        warn(warning)
