"""Gated DeltaNet's operations as launches of the compiled kernels."""


class FusedRecurrent:
    pass
