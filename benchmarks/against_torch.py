"""SmolLM2-135M with AdamW, 2 x 512 tokens a step: hpcopt beside PyTorch on the same cores, in fp32 and bf16."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.measure import (
    GIB,
    KEEP_MEMORY,
    SMOLLM2,
    Measured,
    run,
    train,
    train_in_torch,
    write_random_rows,
)
from hpcopt.layout.spec import ModelSpec
from hpcopt.store.hf.source import find_model
from hpcopt.system.resources import usable_cores

BATCH, LENGTH, LORA_RANK = 2, 512, 16
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16}
Runs = Iterator[tuple[str, Callable[[], Measured]]]


def torch_rate(precision: str) -> float:
    """The best FLOP/s of a large product, of as many as fit into a second."""
    size, seconds = 2048, list[float]()
    a, out = (torch.rand(size, size, dtype=PRECISIONS[precision]) for _ in range(2))
    while sum(seconds) < 1:
        started = time.perf_counter()
        torch.matmul(a, a.T, out=out)
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def own_rate(cores: int, precision: str) -> float:
    flags = ("--device", "cpu", "--threads", cores, "--precision", precision, "--json")
    figures = json.loads(run(sys.executable, "-m", "hpcopt", "bench", "compute", *flags))["figures"]
    return next(figure["high"] for figure in figures if figure["name"] == "compute.matmul")


def flops_per_token(spec: ModelSpec, trained: int) -> float:
    """Forward and the two gradients; attention counts only its causal half, and nothing recomputed counts."""
    attention = spec.layers * spec.heads * spec.head_dim * LENGTH
    adapters = 0 if trained == spec.parameters else trained
    return 4 * (spec.parameters + adapters) + 2 * trained + 6 * attention


@dataclass(frozen=True)
class Trial:
    """Each program's first layout is one process with all cores."""

    rows: Path
    steps: int
    cores: int
    method: str

    def ours(self, precision: str) -> Runs:
        flags = ("--model", SMOLLM2, "--data", self.rows, "--method", self.method, "--precision", precision)
        flags += ("--seq-len", LENGTH, "--global-batch-size", BATCH)
        if self.method != "full":  # As the peer's.
            flags += ("--lora-targets", "q_proj,k_proj,v_proj,o_proj")
        yield "1 rank", partial(train, 1, self.steps, *flags, "--threads", self.cores)
        if self.cores > 1:
            flags += ("--threads", self.cores // 2, "--tp", 1, "--pp", 1) + ("--zero",) * (
                self.method == "full"
            )
            yield "2 replicas", partial(train, 2, self.steps, *flags)

    def theirs(self, precision: str, compiled: bool = False) -> Runs:
        flags = ("--model", SMOLLM2, "--rows", self.rows, "--batch", BATCH, "--steps", self.steps)
        flags += ("--lora-rank", LORA_RANK if self.method == "lora" else 0)
        flags += ("--bf16",) * (precision == "bf16") + ("--compile",) * compiled
        mode, alone = "compiled" if compiled else "eager", (1, *flags, "--threads", self.cores)
        if not compiled:
            yield "eager, default malloc", partial(train_in_torch, *alone)
        yield mode, partial(train_in_torch, *alone, env=KEEP_MEMORY)
        if self.cores > 1:
            yield (
                f"{mode}, DDP",
                partial(train_in_torch, 2, *flags, "--threads", self.cores // 2, env=KEEP_MEMORY),
            )


class Tried(NamedTuple):
    title: str
    result: Measured
    again: Callable[[], Measured]


def try_each(program: str, precision: str, runs: Runs) -> list[Tried]:
    tried = []
    for name, measure in runs:
        tried.append(last := Tried(f"{program:9}{precision:6}{name:23}", measure(), measure))
        figures = f"{last.result.tokens_per_s:7.1f} tokens/s  {last.result.peak_bytes / GIB:5.2f} GiB"
        print(f"  {last.title}{figures}", flush=True)
    return tried


def fastest(*lists: list[Tried]) -> Tried:
    return max((each for tried in lists for each in tried), key=lambda each: each.result.tokens_per_s)


def final(entrants: dict[str, Tried], cores: int, rounds: int) -> dict[str, float]:
    """The medians of runs that take turns, since a shared machine's speed drifts."""
    titles, figures = {name: each.title for name, each in entrants.items()}, defaultdict(list)
    for _ in range(rounds):
        for name, each in entrants.items():
            figures[name].append(each.again().tokens_per_s)
            if name in PRECISIONS:
                figures[f"{name} matmul"].append(own_rate(cores, name) / 1e9)
    print(f"  the fastest of each again, in turn, {rounds} times:")
    for name, values in figures.items():
        title = titles.get(name, f"{name}, GFLOP/s")
        print(f"  {title:38}{' '.join(f'{value:7.1f}' for value in values)}", flush=True)
    return {name: statistics.median(values) for name, values in figures.items()}


def try_peers(trial: Trial, compiled: bool, precisions: list[str]) -> dict[str, list[Tried]]:
    peers = {precision: try_each("PyTorch", precision, trial.theirs(precision)) for precision in precisions}
    if compiled:
        faster = max(peers, key=lambda precision: fastest(peers[precision]).result.tokens_per_s)
        peers[faster] += try_each("PyTorch", faster, trial.theirs(faster, compiled=True))
    return peers


def compare(trial: Trial, args: argparse.Namespace) -> None:
    mine = {precision: try_each("hpcopt", precision, trial.ours(precision)) for precision in args.precisions}
    entrants = {precision: fastest(tried) for precision, tried in mine.items()}
    if peers := try_peers(trial, args.compile, args.precisions) if args.peer else {}:
        entrants["peer"] = fastest(*peers.values())
    speeds = final(entrants, trial.cores, args.rounds)
    if peers:
        print(f"  our best over PyTorch's best: {max(speeds[each] for each in mine) / speeds['peer']:.2f}x")
    for precision, tried in peers.items():
        memory = mine[precision][0].result.peak_bytes / tried[0].result.peak_bytes
        print(f"  {precision}: {memory:.2f}x eager PyTorch's memory on one rank")
    trained = fastest(*mine.values()).result.summary["trainable_parameters"]
    gflop = flops_per_token(find_model(SMOLLM2, weights=True).spec, trained) / 1e9
    for precision in mine:
        print(
            f"  {precision}: {speeds[precision] * gflop / speeds[f'{precision} matmul']:.0%} of our matmul rate"
        )


def main() -> None:
    parser, switch = argparse.ArgumentParser(description=__doc__), argparse.BooleanOptionalAction
    parser.add_argument("--steps", type=int, default=5, help="the first is not timed")
    parser.add_argument(
        "--rounds", type=int, default=3, help="runs of the fastest layouts, which give the ratios"
    )
    parser.add_argument("--methods", nargs="+", choices=["full", "lora"], default=["full", "lora"])
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--peer", action=switch, default=True, help="run PyTorch too")
    parser.add_argument(
        "--compile", action=switch, default=True, help="and compile it, in its faster precision"
    )
    args = parser.parse_args()
    cores = len(usable_cores())
    for precision in args.precisions if args.peer else ():
        own, theirs = own_rate(cores, precision) / 1e9, torch_rate(precision) / 1e9
        print(
            f"a large matmul in {precision} on {cores} cores, GFLOP/s: hpcopt {own:.0f}, PyTorch {theirs:.0f}"
        )
    with tempfile.TemporaryDirectory() as folder:
        rows = write_random_rows(Path(folder, "rows.jsonl"), BATCH * args.steps, LENGTH)
        for method in args.methods:
            print(f"{method}:")
            compare(Trial(rows, args.steps, cores, method), args)


if __name__ == "__main__":
    main()
