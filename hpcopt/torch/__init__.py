"""The strategies around a PyTorch model and its optimizer. docs/pytorch.md is the manual.

Nothing else in hpcopt imports PyTorch, or this.
"""

from hpcopt.torch.replicas import Replicas

__all__ = ["Replicas"]
