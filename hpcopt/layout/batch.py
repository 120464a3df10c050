"""What data hands to the model."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

NO_TARGET = -100


@dataclass(frozen=True)
class TokenSequence:
    """Up to `seq_len` input tokens of one or more examples. It is never padded."""

    tokens: NDArray[np.int32]
    targets: NDArray[np.int32]
    """What each token must predict (already shifted), or `NO_TARGET`."""
    edges: NDArray[np.int32]
    """Where each example starts, then the length. Attention and positions stop at every edge."""
    reference: NDArray[np.float32] | None = None
    """A preference pair is two examples, the chosen one first. These are their reference log-probabilities."""
    shared: int = 0
    """So many first tokens are the same in all its examples, have no target, and are computed once."""

    @property
    def computed(self) -> int:
        return len(self.tokens) - self.shared * (len(self.edges) - 2)


@dataclass(frozen=True, kw_only=True)
class Rollouts(TokenSequence):
    """A prompt with each of its sampled answers, but for those that teach nothing."""

    advantages: NDArray[np.float32]
    log_p: NDArray[np.float64]
    """Both are for each target, the second as the sampler found it."""
    rewards: NDArray[np.float64]
    completion_tokens: int
    """Both are of all its answers."""


@dataclass(frozen=True, kw_only=True)
class MarkedAnswer(TokenSequence):
    """Its `reference` is of itself, and of `mismatched`."""

    is_good: bool
    mismatched: TokenSequence
    """Its prompt, with the answer to another."""
