"""Every operation as plain array code for NumPy and CuPy: the oracle, and the provider of last resort."""

from hpcopt.backend.reference.attention import AttentionOps
from hpcopt.backend.reference.codec import CodecOps
from hpcopt.backend.reference.experts import ExpertOps
from hpcopt.backend.reference.recurrent import RecurrentOps
from hpcopt.backend.reference.updates import UpdateOps


class ReferenceOps(ExpertOps, AttentionOps, RecurrentOps, UpdateOps, CodecOps):
    """Allocates temporaries freely. Given fp64 arrays it computes in fp64, for finite differences."""
