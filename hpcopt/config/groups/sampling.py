"""How a run samples answers and scores them, and the teacher that it learns from."""

from hpcopt.config.groups.base import COUNT, NOT_NEGATIVE, SettingsGroup, only_with, option
from hpcopt.config.option import Need, Resume

_DISTILLS = only_with("objective", "distill")
_SAMPLES = (Need("--objective grpo or --on-policy", lambda s: s.samples),)
_DECODES = (Need("--reward or --on-policy", lambda s: s.decodes),)


# fmt: off
class SamplingConfig(SettingsGroup, group="rewards and teachers"):
    reward: tuple[str, ...] = option(
        (), "score GRPO's answers, and in any run those to held-out prompts, by the sum of these: exact_match, "
        "final_number, or FILE.py:FUNCTION", "NAME", resume=Resume.CARRY, planned=True)
    num_generations: int = option(
        lambda s: 1 if s.on_policy else 8, "answers to each prompt", "N", bounds="[1, 1024]", needs=_SAMPLES,
        default_text="8; 1 with --on-policy")
    max_new_tokens: int = option(256, "the longest answer", "N", bounds=COUNT, needs=_DECODES)
    temperature: float = option(1.0, "divides the logits", "X", bounds="[0.01, 100]", needs=_SAMPLES)
    kl_beta: float = option(
        0.0, "weight of the KL divergence from the run's first model", "X", bounds=NOT_NEGATIVE,
        needs=only_with("objective", "grpo"))
    teacher: str | None = option(
        None, "a model, an adapter or a run with the same tokenizer", "MODEL", needs=_DISTILLS, resume=Resume.CARRY,
        planned=True, path=True)
    on_policy: bool = option(False, "the teacher corrects the model's own answers to the prompts", needs=_DISTILLS)
