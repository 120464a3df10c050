"""Weights & Biases. All jobs of a run share one id, which RUN/wandb.json keeps."""

import json
import os
import shlex
import textwrap
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import wandb

from hpcopt.config.option import Resume
from hpcopt.config.settings import OPTIONS
from hpcopt.training.loggers.base import LogRequest

_SECONDS_TO_CONNECT = 15


def _run_id(request: LogRequest) -> str:
    """A server never forgets a step, so a run that goes back with other settings gets a new id."""
    path = Path(request.folder, "wandb.json")
    kinds = Resume.FIXED, Resume.LOWER
    shaping = {name: value for name, value in request.settings.items() if OPTIONS[name].resume in kinds}
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        stored = json.loads(path.read_text())
        if all(stored["settings"].get(name, value) == value for name, value in shaping.items()):
            return str(stored["id"])
    new = os.urandom(6).hex()
    path.write_text(json.dumps({"id": new, "settings": shaping}, indent=2) + "\n")
    return new


class Wandb:
    """Online it goes on after the server's last step. Offline folders cannot be joined, so each holds all steps."""

    def __init__(self, request: LogRequest, say: Callable[[str], None], warn: Callable[[str], None]) -> None:
        defaults = {
            "WANDB_PROJECT": "hpcopt",
            "WANDB_NAME": Path(request.folder).name,
            "WANDB_DIR": request.folder,
            "WANDB_RUN_ID": _run_id(request),
            "WANDB_INIT_TIMEOUT": str(_SECONDS_TO_CONNECT),
            "WANDB_CONSOLE": "off",
        }
        for name, value in defaults.items():
            os.environ.setdefault(name, value)
        self._run = self._start(request.settings, warn)
        self.next_step: int = 0 if self._run.offline else self._run.step
        if self._run.offline:
            say(f"wandb is offline; upload with: wandb sync {shlex.quote(str(Path(self._run.dir).parent))}")
        elif self._run.url:
            say(f"wandb: {self._run.url}")

    @staticmethod
    def _start(config: dict[str, Any], warn: Callable[[str], None]) -> Any:
        if wandb.setup().settings.mode not in ("offline", "dryrun"):
            try:
                return wandb.init(config=config, resume="allow", allow_val_change=True)
            except Exception as error:  # No key, no network, no permission: each has its own type.
                cause = textwrap.shorten(str(error), 160).rstrip(".")  # It may quote a whole web page.
                warn(
                    f"wandb cannot log online ({cause}), so it logs offline. WANDB_MODE=offline skips the try."
                )
                wandb.teardown()
                os.environ["WANDB_MODE"] = "offline"
        return wandb.init(config=config)

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        self._run.log(dict(scalars), step=step, commit=True)
        self.next_step = step + 1

    def flush(self) -> None:
        pass

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
