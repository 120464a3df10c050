from hpcopt.api.optimizer import Optimizer
from hpcopt.calls import evaluate, export, fit, generate
from hpcopt.errors import HpcoptError, InputError

__version__: str
__all__ = ["HpcoptError", "InputError", "Optimizer", "__version__", "evaluate", "export", "fit", "generate"]
