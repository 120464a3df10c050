"""The cases of Gated DeltaNet's operations."""

from hpcopt.backend.probes.base import CaseMaker


class RecurrentCases(CaseMaker):
    pass
