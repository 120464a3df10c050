"""The newest families with AdamW, on shapes of over 100M active parameters: hpcopt beside transformers.

python -m benchmarks.families [--only NAME...] [--compile]
"""

import argparse
import json
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.measure import GIB, KEEP_MEMORY, Measured, train, train_in_torch, write_random_rows
from hpcopt.families.hf_config import read_spec
from hpcopt.system.resources import usable_cores

VOCAB, LENGTH = 32000, 512
_SHAPE = {
    "vocab_size": VOCAB, "hidden_size": 768, "intermediate_size": 2688, "num_hidden_layers": 12,
    "num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64, "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}  # fmt: skip
_QWEN = _SHAPE | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 256}
_QWEN |= {"linear_num_key_heads": 6, "linear_num_value_heads": 12}
_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 512}
_SIGMOIDS = _SHAPE | _EXPERTS | {"n_routed_experts": 16, "first_k_dense_replace": 1}
_LATENT = {"num_attention_heads": 8, "num_key_value_heads": 8, "q_lora_rank": 384, "kv_lora_rank": 256}
_GEMMA = _SHAPE | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 128}
_PER_LAYER = {
    "hidden_size_per_layer_input": 64,
    "vocab_size_per_layer_input": VOCAB,
    "num_kv_shared_layers": 6,
}
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5": _QWEN | {"model_type": "qwen3_5_text"},
    "qwen3.5-moe": _QWEN | _EXPERTS | {"model_type": "qwen3_5_moe_text", "num_experts": 16},
    "gpt-oss": _SHAPE | {"model_type": "gpt_oss", "intermediate_size": 640, "num_local_experts": 16},
    "deepseek-v3": _SIGMOIDS | _LATENT | {"model_type": "deepseek_v3", "n_group": 4, "topk_group": 2},
    "glm-4.5": _SIGMOIDS | {"model_type": "glm4_moe"},
    "gemma-4": _GEMMA | _PER_LAYER | {"model_type": "gemma4_text", "final_logit_softcapping": 30.0},
    "ministral-3": _SHAPE | {"model_type": "ministral3"},
}


def _fastest(runs: dict[str, Callable[[], Measured]]) -> tuple[str, Measured]:
    return max(((name, run()) for name, run in runs.items()), key=lambda each: each[1].tokens_per_s)


def compare(config: Path, rows: Path, args: argparse.Namespace) -> str:
    """Each program's fastest way runs again, in turns."""
    cores, flags = len(usable_cores()), ("--from-scratch", "--data", rows, "--seq-len", LENGTH, "--no-pack")
    flags += ("--global-batch-size", args.batch, "--micro-batch-size", args.batch, "--threads", cores)
    spec = read_spec(json.loads(config.read_text()), config.name)
    flags += ("--router-loss-weight", 0) if spec.mixture else ()  # As in transformers by default.
    peer = (
        "--model",
        config,
        "--rows",
        rows,
        "--threads",
        cores,
        "--batch",
        args.batch,
        "--steps",
        args.steps,
    )
    ours: dict[str, Callable[[], Measured]] = {}
    theirs: dict[str, Callable[[], Measured]] = {}
    for precision in args.precisions:
        ours[precision] = partial(train, 1, args.steps, "--model", config, *flags, "--precision", precision)
        own = (*peer, "--bf16") if precision == "bf16" else peer
        theirs[precision] = partial(train_in_torch, 1, *own, env=KEEP_MEMORY)
        if args.compile:
            theirs[f"{precision} compiled"] = partial(train_in_torch, 1, *own, "--compile", env=KEEP_MEMORY)
    (our_way, first), (their_way, their_first) = _fastest(ours), _fastest(theirs)
    turns = [(first, their_first)] + [(ours[our_way](), theirs[their_way]()) for _ in range(args.rounds - 1)]
    rate, their_rate = (
        statistics.median(each.tokens_per_s for each in side) for side in zip(*turns, strict=True)
    )
    return (
        f"{spec.active_parameters / 1e6:4.0f}M of {spec.parameters / 1e6:4.0f}M  "
        f"hpcopt {our_way} {rate:5.0f} tokens/s {first.peak_bytes / GIB:4.1f} GiB  "
        f"transformers {their_way} {their_rate:5.0f} tokens/s {their_first.peak_bytes / GIB:4.1f} GiB  "
        f"{rate / their_rate:.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"])
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--batch", type=int, default=2, help=f"sequences of {LENGTH} tokens in a step")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also try torch.compile")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = write_random_rows(Path(folder, "rows.jsonl"), args.batch * args.steps, LENGTH, VOCAB)
        for name in args.only:
            (config := Path(folder, "config.json")).write_text(json.dumps(SHAPES[name]))
            print(f"{name:13}{compare(config, rows, args)}", flush=True)


if __name__ == "__main__":
    main()
