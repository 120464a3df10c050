"""The length of a run, and of its steps."""

from typing import TYPE_CHECKING

from hpcopt.config.groups.base import BATCH, SettingsGroup, option
from hpcopt.config.option import Resume
from hpcopt.integers import ceil_div

if TYPE_CHECKING:
    from hpcopt.config.settings import Settings


BUILT_IN_STEPS = 300
USUAL_BATCH = 16


def _global_batch(s: "Settings") -> int:
    """With 16 tokens for each hidden feature, Muon's iteration takes at most a fifth of a step."""
    wanted = ceil_div(16 * s.facts.hidden, s.seq_len) if s.optimizer == "muon" and s.starts_random else 0
    if wanted <= USUAL_BATCH or s.samples:
        return max(USUAL_BATCH, s.replicas)
    return ceil_div(wanted, s.replicas) * s.replicas


def _micro_batch(s: "Settings") -> int:
    sequences = ceil_div(s.global_batch_size, s.replicas)
    # A pipeline idles unless it has several micro-batches for each stage.
    return max(
        1, min({"cpu": 2048, "cuda": 8192}[s.device] // s.computed_tokens, sequences // (2 * s.pp - 1))
    )


# fmt: off
class StepsConfig(SettingsGroup, group="steps"):
    max_steps: int | None = option(
        None, "length of the run in optimizer steps", "N", bounds="[1, 1000000000]",
        default_text=f"as --epochs gives; {BUILT_IN_STEPS} on the built-in text", resume=Resume.LENGTH)
    epochs: float | None = option(
        None, "length of the run in passes over the data; with --max-steps the shorter counts", "X",
        default_text="a fine-tune makes 3, fewer of much data and more of very little; pre-training makes 1",
        bounds="(0, 1000000]", resume=Resume.LENGTH)
    global_batch_size: int = option(
        _global_batch, "sequences, pairs or prompts a step, over all replicas", "N", bounds=BATCH, planned=True,
        default_text="16, or one for each replica if that is more; fewer for little data; from scratch, more for a "
        "wide model or much data")
    micro_batch_size: int = option(
        _micro_batch, "sequences that a replica holds at once", "N", bounds=BATCH,
        default_text="about 2,048 tokens' worth; 8,192 on a GPU", resume=Resume.LAYOUT, searched=True)
    seed: int = option(0, "seeds weights, shuffles and dropout", "N", bounds="[0, 4294967296)")
