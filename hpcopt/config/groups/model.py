"""The model, and which of its weights are trained."""

from typing import Literal

from hpcopt.config.groups.base import FRACTION, POSITIVE, SettingsGroup, option
from hpcopt.config.option import Need, Resume
from hpcopt.errors import InputError

TINY = "tiny"
"""The built-in model."""
LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
RARE_TARGETS = (
    "in_proj_qkv",
    "in_proj_z",
    "in_proj_b",
    "in_proj_a",
    "out_proj",
    "q_a_proj",
    "q_b_proj",
    "kv_a_proj_with_mqa",
    "kv_b_proj",
    "per_layer_input_gate",
    "per_layer_projection",
    "per_layer_model_projection",
)
"""Those of DeltaNet, of latent attention and of per-layer embeddings."""
FUSED_TARGETS = {"qkv_proj": LORA_TARGETS[:3], "gate_up_proj": LORA_TARGETS[4:6]}
FUSED_TARGETS |= {"w1": ("gate_proj",), "w3": ("up_proj",), "w2": ("down_proj",)}
"""Some families store these projections as one matrix, or under another name."""
ALL_LINEAR = "all-linear"
USUAL_RANK = 16
NO_TOKENS = "none"
"""For --train-tokens."""
_ADAPTERS = (Need("--method lora or qlora", lambda s: s.method != "full"),)


# fmt: off
class ModelConfig(SettingsGroup, group="model"):
    model: str = option(
        TINY, "a preset, a Hugging Face folder, a config.json, a hub id, or a PEFT adapter to go on with", "MODEL",
        resume=Resume.MOVE, planned=True, path=True)
    revision: str | None = option(None, "a branch, tag or commit of a hub model", "NAME", default_text="main")
    adapter: str | None = option(
        None, "a PEFT adapter to go on with, where --model names its base", "DIR", resume=Resume.MOVE, path=True)
    from_scratch: bool = option(False, "start from random weights")
    tokenizer: str | None = option(
        None, "a tokenizer.json, its folder or a hub id; the vocabulary grows to fit it", "FILE|MODEL",
        default_text="the model's own", resume=Resume.MOVE, path=True,
        needs=(Need("--from-scratch", lambda s: s.starts_random),))
    method: Literal["full", "lora", "qlora", "auto"] = option(
        "full", "which weights are trained; auto takes the first of the three that fits", planned=True)
    lora_rank: int = option(
        USUAL_RANK, "rank of the adapters", "N", bounds="[1, 16384]", needs=_ADAPTERS, planned=True)
    lora_alpha: float = option(
        lambda s: 2.0 * s.lora_rank, "adapters are scaled by alpha / rank", "X",
        bounds=POSITIVE, default_text="2 x rank", needs=_ADAPTERS)
    lora_dropout: float = option(0.0, "dropout on the adapters' input", "P", bounds=FRACTION, needs=_ADAPTERS)
    lora_targets: str = option(
        # Adapters on every expert would outweigh the rest by far.
        lambda s: ",".join(s.facts.attention_targets or LORA_TARGETS[:4]) if s.facts.has_experts else ALL_LINEAR,
        "projections that get adapters", "NAME", default_text="all-linear; in a mixture of experts, attention's",
        needs=_ADAPTERS, check=lambda s: s.adapted)
    train_tokens: tuple[str, ...] = option(
        ("auto",), "also train these tokens' rows of the embedding and the head; auto is the chat template's markers "
        "that the model never learnt", "auto|none|TOKEN", default_text="auto",
        needs=(Need(_ADAPTERS[0].words, lambda s: s.method != "full" or s.train_tokens == (NO_TOKENS,)),))
    grow_vocab: bool = option(False, "add and train a row for each token that the tokenizer has and the model lacks")

    @property
    def starts_random(self) -> bool:
        return self.from_scratch or self.model.lower() == TINY

    @property
    def token_rows(self) -> tuple[int, ...]:
        """The ids of the tokens whose rows are trained beside the adapters."""
        return () if self.method == "full" else self.facts.token_ids

    @property
    def adapted(self) -> tuple[str, ...]:
        """The projections that get adapters, where the model has them."""
        if self.method == "full":
            return ()
        names = set(self.lora_targets.replace(",", " ").split()) or {self.lora_targets}
        if names == {ALL_LINEAR}:
            return LORA_TARGETS + RARE_TARGETS
        names = {part for name in names for part in FUSED_TARGETS.get(name, (name,))}
        if unknown := sorted(names - {*LORA_TARGETS, *RARE_TARGETS}):
            raise InputError(
                f"--lora-targets names {unknown[0]!r}, which cannot get an adapter.",
                f"Use all-linear, or some of {','.join(LORA_TARGETS)}.")
        return tuple(name for name in LORA_TARGETS + RARE_TARGETS if name in names)
