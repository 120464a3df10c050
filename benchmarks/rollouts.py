"""Runs on SmolLM2-135M-Instruct that sample or have a teacher, each with its planned and its measured memory.

python -m benchmarks.rollouts uneven     GRPO on 2 replicas, sync against async, with some long answers
python -m benchmarks.rollouts distill    fine-tuning on a larger model's answers, against distilling it
"""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.grpo import MODEL, questions
from benchmarks.measure import GIB, MPIRUN, run

TEACHER, HELD_OUT = "HuggingFaceTB/SmolLM2-360M-Instruct", 64
REWARD = ("--reward", f"{__file__}:ends_with_the_age")
HPCOPT = (sys.executable, "-m", "hpcopt")


def ends_with_the_age(completions: list[Any], age: list[str], **_: Any) -> list[float]:
    texts = (each if isinstance(each, str) else each[0]["content"] for each in completions)
    return [float(re.findall(r"\d+", text)[-1:] == [own]) for text, own in zip(texts, age, strict=True)]


def _data(folder: Path, rows: list[dict[str, Any]]) -> tuple[object, ...]:
    return (
        "--data",
        _write(folder / "rows.jsonl", rows[HELD_OUT:]),
        "--eval-data",
        _write(folder / "held.jsonl", rows[:HELD_OUT]),
    )


def _write(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _train(folder: Path, ranks: int, *flags: object) -> tuple[dict[str, Any], list[dict[str, Any]], str]:
    common = "--model", MODEL, *REWARD, "--precision", "bf16", "--no-keep-best", "--output-dir", folder
    run(MPIRUN, "-n", ranks, *HPCOPT, "train", *common, *flags)
    summary = json.loads((folder / "summary.json").read_text())
    first = summary["ranks"][0]
    memory = f"peak {first['peak_bytes'] / GIB:.3f} GiB, planned {first['planned_bytes'] / GIB:.3f}"
    return summary, [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()], memory


def uneven(folder: Path) -> None:
    """One prompt in five asks for a story, which runs to the limit."""
    rows = [{"prompt": row["prompt"], "age": row["answer"]} for row in questions()]
    for row in rows[HELD_OUT::5]:
        row["prompt"] = f"Write a long story about someone who is {row['age']}."
    flags = "--objective", "grpo", *_data(folder, rows), "--max-new-tokens", 128, "--global-batch-size", 4
    flags += "--max-steps", 30, "--eval-every", 0, "--tp", 1
    for strategy in ("sync", "async"):
        summary, lines, memory = _train(folder / strategy, 2, *flags, "--strategy", strategy)
        lengths = sorted(
            len(json.loads(line)["completion_ids"]) for line in (folder / strategy / "rollouts.jsonl").open()
        )
        print(
            f"{strategy}: {sum(line['answers'] for line in lines) / summary['seconds']:.2f} rollouts/s, median length "
            f"{lengths[len(lengths) // 2]}, {lengths.count(128) / len(lengths):.0%} at the limit; held-out reward "
            f"{summary['eval_reward']:.0%}; {memory}",
            flush=True,
        )


def distill(folder: Path) -> None:
    """The rows' answers are sampled from the teacher, so both runs learn from it."""
    rows = [{"prompt": row["prompt"], "age": row["answer"]} for row in questions()[: HELD_OUT + 256]]
    asked, answers = _write(folder / "asked.jsonl", rows), folder / "answers.jsonl"
    length = "--max-new-tokens", 128  # Training cuts rows before that, so no false end of turn is learnt.
    run(
        *HPCOPT,
        "generate",
        TEACHER,
        "--data",
        asked,
        "--temperature",
        1,
        *length,
        *REWARD,
        "--output",
        answers,
    )
    for row, line in zip(rows, answers.read_text().splitlines(), strict=True):
        row["completion"] = json.loads(line)["completion"]
    flags = (
        *_data(folder, rows),
        *length,
        "--epochs",
        1,
        "--global-batch-size",
        8,
        "--no-pack",
        "--seq-len",
        96,
    )
    for model in (MODEL, TEACHER):
        scored = (
            "--data",
            folder / "held.jsonl",
            *length,
            *REWARD,
            "--output",
            folder / f"{Path(model).name}.jsonl",
        )
        reward = json.loads(run(*HPCOPT, "generate", model, *scored, "--json"))["reward"]
        loss = json.loads(run(*HPCOPT, "eval", model, "--eval-data", folder / "held.jsonl", "--json"))[
            "eval_loss"
        ]
        print(f"{model}: held-out cross-entropy {loss:.3f}, score {reward:.0%}", flush=True)
    for name, more in {
        "fine-tuned": (),
        "distilled": ("--objective", "distill", "--teacher", TEACHER),
    }.items():
        summary, _, memory = _train(folder / name, 1, *flags, *more, "--eval-every", 0)
        scored = json.loads(
            run(*HPCOPT, "eval", folder / name, "--eval-data", folder / "held.jsonl", "--json")
        )
        print(
            f"{name}: held-out cross-entropy {scored['eval_loss']:.3f}, score {summary['eval_reward']:.0%}, "
            f"{summary['seconds']:.0f} s in steps; {memory}",
            flush=True,
        )


if __name__ == "__main__":
    cases = {"uneven": uneven, "distill": distill}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    with tempfile.TemporaryDirectory() as scratch:
        cases[parser.parse_args().case](Path(scratch))
