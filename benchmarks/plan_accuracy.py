"""Sets plans beside real runs: peak resident memory, and step time after calibration.

python -m benchmarks.plan_accuracy [--only NAME...] [--folder DIR]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.families import SHAPES
from hpcopt.families.presets import PRESETS

SEQ_LEN, STEPS = 512, 3
USUAL = f"--seq-len {SEQ_LEN} --max-steps {STEPS} --save-every 0 --val-split 0 --device cpu --tp 1 --pp 1"
_ATTENTION = "--lora-targets q_proj,k_proj,v_proj,o_proj"
RUNS = {
    "full": (1, "--global-batch-size 1"),
    "lora-short": (1, f"--global-batch-size 1 --method lora {_ATTENTION} --seq-len 32"),
    "qlora-saving": (1, f"--global-batch-size 1 --method qlora {_ATTENTION} --save-every 2 --val-split 0.1"),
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


def calibrate(folder: Path, ranks: int) -> Path:
    """Again, as a user would, where the plan calls the calibration noise."""
    path = folder / f"bench-{ranks}.json"
    for _ in range(3):
        if (
            path.exists()
            and not plan_for("--device", "cpu", "--ranks", ranks, "--calibration", path)["warnings"]
        ):
            break
        path.unlink(missing_ok=True)
        hpcopt(ranks, "bench", "compute", *["comm"] * (ranks > 1), "--iters", 21, "--output", path)
    return path


def plan_for(*flags: object) -> dict[str, Any]:
    return dict(json.loads(hpcopt(0, "plan", "--json", *flags)))


def _flags(words: str, folder: Path) -> dict[str, str]:
    pairs = (flag.strip().partition(" ") for flag in words.split("--")[1:])
    return {f"--{name}": value.format(folder=folder) for name, _, value in pairs}


def compare(name: str, model: str, folder: Path) -> str:
    ranks, words = RUNS[name]
    given = {"--model": model, "--data": f"{folder}/text.txt"} | _flags(USUAL, folder) | _flags(words, folder)
    flags: list[object] = [word for pair in given.items() for word in pair if word]
    flags += ["--ranks", ranks, "--calibration", calibrate(folder, ranks), "--output", folder / "plan.h5"]
    plan = plan_for(*flags)
    with tempfile.TemporaryDirectory(dir=folder) as run:
        hpcopt(ranks, "train", "--plan", folder / "plan.h5", "--output-dir", run)
        summary = json.loads(Path(run, "summary.json").read_text())
        metrics = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    peak = max(rank["peak_bytes"] for rank in summary["ranks"])
    worst = max((rank["planned_bytes"] / rank["peak_bytes"] - 1 for rank in summary["ranks"]), key=abs)
    # The first step also pays for touching every page, and other programs only ever add time.
    seconds = min(line["step_s"] for line in metrics[1:])
    cells = (
        name,
        f"{plan['peak_bytes'] / 2**20:,.0f}",
        f"{peak / 2**20:,.0f}",
        f"{worst:+.1%}",
        f"{plan['step_s']:.2f}",
        f"{seconds:.2f}",
        f"{plan['step_s'] / seconds - 1:+.0%}",
        " ".join(f"{(rank['peak_bytes'] - rank['buffer_bytes']) / 2**20:.0f}" for rank in summary["ranks"]),
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--folder", type=Path, help="keeps the calibrations, for another call")
    args = parser.parse_args()
    titles = "run, planned MiB, peak MiB, worst rank's error, planned s, step s, error, runtime MiB by rank"
    print(f"| {titles.replace(', ', ' | ')} |\n|{'---|' * len(titles.split(', '))}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        write_text(folder / "text.txt")
        for name, config in CONFIGS.items():
            (folder / f"{name}.json").write_text(json.dumps(config))
        for name in args.only:
            print(compare(name, args.model, folder), flush=True)


if __name__ == "__main__":
    main()
