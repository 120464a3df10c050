"""Each command from launch to exit, on an input and on ten times that, beside a peer or the machine's limit.

python -m benchmarks.commands [--only WORD...] [--turns 3] [--llama-bench PROGRAM]

The last column compares what the larger input adds, and so leaves out both sides' start-up.
llama.cpp's row needs the `gguf` package.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.corpora import write_rows
from benchmarks.measure import KEEP_MEMORY, SMOLLM2, run, write_random_rows
from hpcopt.families.presets import PRESETS
from hpcopt.store.hf.source import find_model
from hpcopt.system.resources import usable_cores

Words = tuple[object, ...]
HPCOPT: Words = (sys.executable, "-m", "hpcopt")
PEER: Words = (sys.executable, Path(__file__).with_name("command_peers.py"))
SCALES = (1, 10)
FROM_PYTHON = """
import hpcopt, json, sys
rows, out = [json.loads(line) for line in open(sys.argv[1])], sys.argv[2]
hpcopt.fit(data=rows, epochs=1, output_dir=f"{out}/run")
hpcopt.generate(f"{out}/run", [row["prompt"] for row in rows], max_new_tokens=4)
hpcopt.export(f"{out}/run", f"{out}/model")
"""


class Case(NamedTuple):
    title: str
    ours: Callable[[int], Words]
    peers: dict[str, Callable[[int], Words]]
    pages: int = 0
    """Bytes to touch before each run. A virtual machine hands idle pages back, and is slow to get them again."""


class Inputs:
    """Each is made when it is first asked for. `out` is emptied before every command."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.out, self.source = folder, folder / "out", find_model(SMOLLM2, weights=True)
        for name in ("endless", "ids", "text", "answers", "trained", "logged", "gguf"):
            setattr(self, name, cache(getattr(self, name)))

    def endless(self) -> Path:
        """SmolLM2 without a stop token, so that every answer has its full length."""
        (model := self.folder / "endless").mkdir()
        (model / "config.json").write_text(json.dumps(self.source.config | {"eos_token_id": None}))
        (model / "model.safetensors").symlink_to(self.source.weight_files()[0])
        return model

    def gguf(self) -> Path:
        run(*PEER, "gguf", self.endless() / "config.json", path := self.folder / "model.gguf")
        return path

    def ids(self, rows: int, length: int) -> Path:
        return write_random_rows(self.folder / f"ids-{rows}-{length}.jsonl", rows, length)

    def text(self, megabytes: int) -> Path:
        return write_rows(self.folder / f"text-{megabytes}.jsonl", megabytes * 1e6)

    def answers(self, rows: int, pairs: bool = True) -> Path:
        with (path := self.folder / f"answers-{rows}-{pairs}.jsonl").open("w") as file:
            for n in range(rows):
                answers = (
                    {"chosen": f" {n + 7}", "rejected": f" {n + 8}"} if pairs else {"answer": f"{n + 7}"}
                )
                print(json.dumps({"prompt": f"{n} + 7 ="} | answers), file=file)
        return path

    def trained(self, scale: int) -> Path:
        """A run of 20M parameters times that, which has a step left."""
        config = PRESETS["smollm2-135m"] | {"vocab_size": 4096, "num_hidden_layers": 5 * scale}
        (path := self.folder / f"config-{scale}.json").write_text(json.dumps(config))
        flags = (
            "--model",
            path,
            "--from-scratch",
            "--optimizer",
            "adamw",
            "--seq-len",
            8,
            "--global-batch-size",
            1,
        )
        flags += "--val-split", 0, "--max-steps", 1, "--no-async-save"
        run(*HPCOPT, "train", *flags, "--output-dir", folder := self.folder / f"trained-{scale}")
        return folder

    def logged(self, steps: int) -> Path:
        run(*HPCOPT, "train", "--max-steps", 1, "--output-dir", folder := self.folder / f"logged-{steps}")
        line = json.loads((folder / "metrics.jsonl").read_text())
        lines = (line | {"step": n, "tokens": 2048 * n, "loss": 1 + 9 / n} for n in range(1, steps + 1))
        (folder / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
        return folder


def cases(made: Inputs, llama_bench: str | None) -> Iterator[Case]:
    out, torch, low = made.out, ("env", *KEEP_MEMORY, *PEER), ("--precision", "bf16")

    def generate(prompts: int, tokens: int, scale: int) -> Words:
        flags = "--data", made.ids(prompts, 16), "--max-new-tokens", tokens * scale, "--temperature", 1, *low
        return *HPCOPT, "generate", made.endless(), *flags, "--output", out / "answers.jsonl"

    def llama_cpp(n: int) -> Words:
        return llama_bench, "-m", made.gguf(), "-p", 0, "-n", 50 * n, "-r", 1, "-t", len(usable_cores())

    def train(objective: str, flags: Words, n: int) -> Words:
        data = "--data", made.answers(300 * n, pairs=objective != "grpo"), "--epochs", 1
        return *HPCOPT, "train", "--objective", objective, *flags, *data, "--output-dir", out / "run"

    def checkpoint(n: int) -> Path:
        return next(made.trained(n).glob("checkpoints/*.h5"))

    def resume(n: int) -> Words:
        return *HPCOPT, "train", "--resume", checkpoint(n), "--max-steps", 2, "--output-dir", out / "run"

    weights = 2 * made.source.spec.parameters
    peers = {"reading the weights": lambda n: (*PEER, "read_memory", weights, 50 * n)}
    yield Case(
        "`generate`, one answer of 50 tokens",
        partial(generate, 1, 50),
        peers | {"llama.cpp": llama_cpp} if llama_bench else peers,
    )
    yield Case(
        "`generate`, 32 answers of 12 tokens",
        partial(generate, 32, 12),
        {"transformers": lambda n: (*torch, "generate", made.endless(), made.ids(32, 16), 12 * n)},
    )
    yield Case(
        "`eval`, 4 x 256 tokens",
        lambda n: (*HPCOPT, "eval", made.endless(), "--eval-data", made.ids(4 * n, 256), *low),
        {"transformers": lambda n: (*torch, "evaluate", made.endless(), made.ids(4 * n, 256))},
    )
    yield Case(
        "`prepare`, 5 MB",
        lambda n: (
            *HPCOPT,
            "prepare",
            "--model",
            SMOLLM2,
            "--data",
            made.text(5 * n),
            "--output",
            out / "tokens.h5",
        ),
        {
            "`tokenizers`": lambda n: (
                *PEER,
                "tokenise",
                made.source.folder / "tokenizer.json",
                made.text(5 * n),
            )
        },
    )
    yield Case(
        "`export`, 20M parameters",
        lambda n: (*HPCOPT, "export", made.trained(n), "--to", out / "model"),
        {"a plain write": lambda n: (*PEER, "write", out / "plain", checkpoint(n).stat().st_size // 3)},
        pages=2 << 30,
    )
    yield Case(
        "resume, one step and save, 20M",
        resume,
        {"a plain read and write": lambda n: (*PEER, "load_and_store", checkpoint(n), out / "plain")},
        pages=6 << 30,
    )
    objectives: dict[str, Words] = {"sft": (), "dpo": (), "kto": (), "distill": ("--teacher", "tiny")}
    objectives["grpo"] = "--reward", "final_number", "--max-new-tokens", 4, "--num-generations", 2
    for name, more in objectives.items():
        yield Case(f"`train`, {name}, `tiny` on 300 rows", partial(train, name, more), {})
    yield Case(
        "`fit`, `generate` and `export` from Python, on those rows",
        lambda n: (sys.executable, "-c", FROM_PYTHON, made.answers(300 * n), out),
        {},
    )
    flags = "--model", "llama-3.1-70b", "--gpu", "H100", "--seq-len", 8192
    yield Case("`plan`, 70B on 512 GPUs", lambda n: (*HPCOPT, "plan", *flags, "--ranks", 512 * n), {})
    yield Case(
        "`report`, 10,000 steps",
        lambda n: (*HPCOPT, "report", made.logged(10_000 * n), "--output", out / "r.html"),
        {},
    )


def timed(words: Words, out: Path, pages: int) -> tuple[float, int]:
    """Seconds, and peak memory in MiB."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    os.sync()
    run(sys.executable, "-c", f"b'x' * {pages}")
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(["timeout", "600", *map(str, words)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode, seconds = status, time.perf_counter() - started
        if status:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, words))} failed:\n{log.read()}")
    return seconds, usage.ru_maxrss >> 10


def row(case: Case, out: Path, turns: int) -> str:
    found = defaultdict(list)
    for _ in range(turns):
        for name, words in ({"": case.ours} | case.peers).items():
            for scale in SCALES:
                found[name, scale].append(timed(words(scale), out, case.pages))
    seconds = {key: statistics.median(each[0] for each in runs) for key, runs in found.items()}
    added = {name: seconds[name, SCALES[1]] - seconds[name, SCALES[0]] for name, _ in seconds}
    cells = (
        case.title,
        ", ".join(f"{seconds['', scale]:.1f}" for scale in SCALES),
        ", ".join(f"{max(each[1] for each in found['', scale]):,}" for scale in SCALES),
        "; ".join(f"{name}: {seconds[name, 1]:.1f}, {seconds[name, 10]:.1f}" for name in case.peers),
        "; ".join(f"{added[name] / added['']:.2f}x" for name in case.peers),
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="the rows whose title has one of these words")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--llama-bench", default=shutil.which("llama-bench"))
    args = parser.parse_args()
    print(
        "| command and smaller input | seconds | MiB | peer, seconds | rate over the peer |\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder:
        made = Inputs(Path(folder))
        for case in cases(made, args.llama_bench):
            if any(word in case.title for word in args.only):
                print(row(case, made.out, args.turns), flush=True)


if __name__ == "__main__":
    main()
