"""Sets plans for GPUs beside what others have published. Nothing is run; docs/performance.md names the sources.

python -m benchmarks.published_plans
"""

import io
import json
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from hpcopt.cli.main import main as hpcopt
from hpcopt.families.presets import PRESETS
from hpcopt.plan.output.text import describe_plan

_TITAN = (
    "--model llama-3.1-8b --gpu H100 --gpu-memory 96GB --gpu-bandwidth 2.4TB/s --target-utilization 0.95 "
    "--seq-len 8192 --micro-batch-size 2 --tp 1 --pp 1 --zero-stage 3 --offload none"
)
# llmq keeps gradients and moments in bf16. Ours are fp32, so the same work needs more memory than the card has.
_LLMQ = "--gpu H100 --gpu-memory 200GB --seq-len 1024 --global-batch-size 512 --recompute 0 --offload none"
SPEEDS = {
    "torchtitan, 8B on 8 H100s": (f"{_TITAN} --ranks 8 --global-batch-size 16", (5762, 6667)),
    "torchtitan, 8B on 128 H100s": (f"{_TITAN} --ranks 128 --global-batch-size 256", (5605, 6514)),
    "llmq, Qwen2.5-0.5B": (f"{_LLMQ} --model qwen2.5-0.5b --micro-batch-size 32", (149_000,)),
    "llmq, Qwen2.5-1.5B": (f"{_LLMQ} --model qwen2.5-1.5b --micro-batch-size 32", (59_100,)),
    "llmq, Qwen2.5-7B": (f"{_LLMQ} --model qwen2.5-7b --micro-batch-size 4", (13_900,)),
}
"""With the published tokens/s of a GPU: eager and compiled, where there are two."""

_TUNE = "--model llama-3.1-8b --gpu RTX-4090 --seq-len 2048 --global-batch-size 2 --micro-batch-size 2"
_ATTENTION = "--lora-targets q_proj,k_proj,v_proj,o_proj"
_70B = f"--model llama-3.1-70b --gpu RTX-4090 --ranks 2 --method qlora {_ATTENTION}"
LIMITS = {
    "short": f"{_TUNE} --method qlora {_ATTENTION} --offload-activations",
    "short-lora": f"{_TUNE} --method lora {_ATTENTION} --offload-activations",
    "70b": f"{_70B} --offload none --target-utilization 0.95",
    "70b-offloaded": _70B,
    "80k": f"--model llama-3.1-8b --gpu RTX-4090 --method qlora {_ATTENTION} --seq-len 80000 --global-batch-size 1",
    "1m": "--model {longer} --gpu H100 --ranks 64 --seq-len 1048576 --global-batch-size 1",
    "qwen3.5": "--model qwen3.5-27b --method lora --gpu H100 --ranks 8",
    "gpt-oss": "--model gpt-oss-20b --method qlora --gpu RTX-4090 --offload none",
    "deepseek": "--model deepseek-v3 --gpu H100 --ranks 1024 --seq-len 4096 --global-batch-size 4096",
    "experts": "--model qwen3-235b-a22b --gpu H100 --ranks 256 --seq-len 4096 --global-batch-size 256",
}


def plan_of(flags: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as printed:
        longer = Path(folder, "llama-3.1-8b.json")
        longer.write_text(json.dumps(PRESETS["llama-3.1-8b"] | {"max_position_embeddings": 2**20}))
        hpcopt(["plan", "--json", *(word.format(longer=longer) for word in flags.split())])
    return dict(json.loads(printed.getvalue()))


def main() -> None:
    print("| run | published tokens/s a GPU | planned | planned / published |\n|---|---|---|---|")
    for name, (flags, published) in SPEEDS.items():
        plan = plan_of(flags)
        speed = plan["tokens_per_s"] / plan["hardware"]["ranks"]
        theirs, ratios = (f"{n:,}" for n in published), (f"{speed / n:.2f}" for n in published)
        print(f"| {name} | {', '.join(theirs)} | {speed:,.0f} | {', '.join(ratios)} |")
    for flags in LIMITS.values():
        print(f"\n{flags}", *describe_plan(plan_of(flags)).splitlines()[:3], sep="\n  ")


if __name__ == "__main__":
    main()
