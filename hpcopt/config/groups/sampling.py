"""How GRPO samples answers and scores them."""

from hpcopt.config.groups.base import COUNT, SettingsGroup, only_with, option
from hpcopt.config.option import Resume

_GRPO = only_with("objective", "grpo")


# fmt: off
class SamplingConfig(SettingsGroup, group="sampling"):
    reward: tuple[str, ...] = option(
        (), "answers are scored by the sum of these: exact_match, final_number, or FILE.py:FUNCTION", "NAME",
        needs=_GRPO, resume=Resume.CARRY)
    num_generations: int = option(8, "answers to each prompt", "N", bounds="[2, 1024]", needs=_GRPO)
    max_new_tokens: int = option(256, "the longest answer", "N", bounds=COUNT, needs=_GRPO)
    temperature: float = option(1.0, "divides the logits", "X", bounds="[0.01, 100]", needs=_GRPO)
