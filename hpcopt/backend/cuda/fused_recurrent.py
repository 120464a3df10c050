"""Gated DeltaNet's operations on the shipped kernels."""

from hpcopt.backend.cuda.launch import Kernels


class FusedRecurrent:
    def __init__(self, kernels: Kernels) -> None:
        self._launch = kernels.launch
