"""Sets plans beside real runs: peak resident memory, and step time after calibration.

python -m benchmarks.plan_accuracy [--only NAME...] [--precision bf16] [--turns 3]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.families import SHAPES
from hpcopt.families.presets import PRESETS

SEQ_LEN, STEPS = 512, 3
USUAL = f"--seq-len {SEQ_LEN} --max-steps {STEPS} --save-every 0 --val-split 0 --device cpu --tp 1 --pp 1"
_ATTENTION = "--lora-targets q_proj,k_proj,v_proj,o_proj"
RUNS = {
    "full": (1, "--global-batch-size 1"),
    "lora-short": (1, f"--global-batch-size 1 --method lora {_ATTENTION} --seq-len 32"),
    "full-short": (1, "--global-batch-size 1 --seq-len 96"),
    "qlora-saving": (1, f"--global-batch-size 1 --method qlora {_ATTENTION} --save-every 2 --val-split 0.1"),
    "qlora-recompute": (1, "--global-batch-size 2 --method qlora --recompute 3"),
    "offload-activations": (1, "--global-batch-size 1 --offload-activations"),
    "experts": (1, "--global-batch-size 2 --micro-batch-size 1 --from-scratch --model {folder}/experts.json"),
    "zero1": (2, "--global-batch-size 2 --zero-stage 1"),
    "zero3": (2, "--global-batch-size 2 --zero-stage 3"),
    "qlora-zero3": (
        2,
        f"--global-batch-size 2 --zero-stage 3 --method qlora {_ATTENTION} --offload-activations",
    ),
    "cp2": (2, "--global-batch-size 1 --seq-len 1024 --cp 2 --no-zero"),
    "wide-tp": (
        2,
        "--global-batch-size 1 --tp 2 --no-sequence-parallel --from-scratch --model {folder}/one-kv-head.json",
    ),
    "pp2": (2, "--global-batch-size 2 --micro-batch-size 1 --pp 2"),
    **{name: (1, f"--global-batch-size 1 --from-scratch --model {{folder}}/{name}.json") for name in SHAPES},
    "ep2": (2, "--global-batch-size 2 --from-scratch --ep 2 --no-zero --model {folder}/deepseek-v3.json"),
}
"""The ranks, and the flags that overrule the usual ones."""
_SMOL = PRESETS["smollm2-135m"]
CONFIGS = {
    "one-kv-head": _SMOL | {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 64},
    "experts": _SMOL
    | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_hidden_layers": 6}
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    **SHAPES,
}
WORDS = "the plan adds up every buffer that a rank holds and a real run shows whether it was right"


def hpcopt(ranks: int, *words: object) -> str:
    launcher = ["mpirun", "-n", str(ranks)] if ranks else []
    command = ["timeout", "600", *launcher, sys.executable, "-m", "hpcopt", *map(str, words)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def write_text(path: Path) -> None:
    """One long document, so that every sequence is full, and the tokenizer is loaded as in real use."""
    path.write_text(" ".join(random.Random(0).choices(WORDS.split(), k=20 * SEQ_LEN)))


def calibrate(folder: Path, ranks: int, precision: str) -> Path:
    """Right before each run, since a shared machine's speed drifts."""
    flags = "--iters", 11, "--precision", precision, "--output", (path := folder / "bench.json")
    hpcopt(ranks, "bench", "compute", *["comm", "--min-bytes", "1MiB"] * (ranks > 1), *flags)
    return path


def plan_for(*flags: object) -> dict[str, Any]:
    return dict(json.loads(hpcopt(0, "plan", "--json", *flags)))


def _flags(words: str, folder: Path) -> dict[str, str]:
    pairs = (flag.strip().partition(" ") for flag in words.split("--")[1:])
    return {f"--{name}": value.format(folder=folder) for name, _, value in pairs}


def _turn(name: str, args: argparse.Namespace, folder: Path) -> tuple[float, ...]:
    ranks, words = RUNS[name]
    given = (
        {"--model": args.model, "--data": f"{folder}/text.txt"}
        | _flags(USUAL, folder)
        | _flags(words, folder)
    )
    flags: list[object] = [word for pair in given.items() for word in pair if word]
    flags += ["--ranks", ranks, "--precision", args.precision, "--output", folder / "plan.h5"]
    plan = plan_for(*flags, "--calibration", calibrate(folder, ranks, args.precision))
    with tempfile.TemporaryDirectory(dir=folder) as run:
        hpcopt(ranks, "train", "--plan", folder / "plan.h5", "--output-dir", run)
        summary = json.loads(Path(run, "summary.json").read_text())
        metrics = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    peak = max(rank["peak_bytes"] for rank in summary["ranks"])
    worst = max((rank["planned_bytes"] / rank["peak_bytes"] - 1 for rank in summary["ranks"]), key=abs)
    seconds = median(line["step_s"] for line in metrics[1:])  # The first step also touches every page.
    return peak / 2**20, worst, seconds, plan["step_s"] / seconds - 1


def compare(name: str, args: argparse.Namespace, folder: Path) -> str:
    peaks, worst, seconds, errors = zip(*(_turn(name, args, folder) for _ in range(args.turns)), strict=True)
    cells = name, f"{median(peaks):,.0f}", f"{max(worst, key=abs):+.1%}", f"{median(seconds):.2f}"
    return f"| {' | '.join(cells)} | {median(errors):+.0%} | {min(errors):+.0%} to {max(errors):+.0%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    titles = "run, peak MiB, its plan's error, step s, its plan's error, over the turns"
    print(f"| {titles.replace(', ', ' | ')} |\n|{'---|' * len(titles.split(', '))}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        write_text(folder / "text.txt")
        for name, config in CONFIGS.items():
            (folder / f"{name}.json").write_text(json.dumps(config))
        for name in args.only:
            print(compare(name, args, folder), flush=True)


if __name__ == "__main__":
    main()
