"""Plans and runs the training of language models on HPC clusters.

The command line, run files and stored files are the public interface. Of the Python names only those
in ``__all__`` are public; every submodule is private and may change.
"""

import importlib

__version__ = "0.1.0"
__all__ = ["HpcoptError", "InputError", "Optimizer", "__version__", "evaluate", "export", "fit", "generate"]

_HOMES = {"Optimizer": "hpcopt.api.optimizer"} | dict.fromkeys(("HpcoptError", "InputError"), "hpcopt.errors")
_HOMES |= dict.fromkeys(("evaluate", "export", "fit", "generate"), "hpcopt.calls")


def __getattr__(name: str) -> object:
    """Imports on first use, so that the command line starts quickly. `__init__.pyi` has the types."""
    if name not in _HOMES:
        raise AttributeError(f"module 'hpcopt' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
