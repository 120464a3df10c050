"""Tokens a second at a real model's shape, from random weights and random tokens."""

import importlib.util
import json
import statistics
from argparse import Namespace
from pathlib import Path

import numpy as np

from benchmarks.gpu_check.bench import Bench, Failed, Skipped
from hpcopt.layout.buffers import format_bytes
from hpcopt.layout.spec import ModelSpec
from hpcopt.plan.gpus import dense_peak
from hpcopt.store.hf.source import find_model

STEPS = 5
"""The first warms up, and the last is slowed by timing each operation."""
PLAIN, PACKED = "plain text", "packed examples"


def flops_per_token(spec: ModelSpec, lengths: np.ndarray) -> float:
    """Forward and backward. Attention counts its causal half; looking up an embedding is no arithmetic."""
    weights = spec.parameters - (0 if spec.tied else spec.vocab * spec.hidden)
    span = float(np.square(lengths).sum() / lengths.sum())
    return 6 * weights + 6 * spec.layers * spec.heads * spec.head_dim * span


class Speed:
    def __init__(self, bench: Bench, args: Namespace) -> None:
        self._bench, self._args, self._source = bench, args, find_model(args.model)
        self._plain_rate: float | None = None
        self.milliseconds: dict[str, dict[str, float]] = {}
        """For each kind of data, the time of each operation in one step."""

    def _rows(self, kind: str) -> tuple[Path, np.ndarray]:
        """Packed examples are a fifth of a sequence long, on average."""
        random, length, count = np.random.default_rng(0), self._args.seq_len, STEPS * self._args.batch
        lengths = np.full(count, length)
        if kind == PACKED:
            lengths = random.exponential(length / 5, 6 * count).clip(2, length).astype(int)
        rows = [random.integers(self._source.spec.vocab, size=size).tolist() for size in lengths]
        return self._bench.write_rows(kind, rows), lengths

    def ours(self, kind: str) -> str:
        args, (data, lengths) = self._args, self._rows(kind)
        flags = "--model", args.model, "--from-scratch", "--device", "cuda", "--data", data, "--save-every", 0
        flags += "--seq-len", args.seq_len, "--max-steps", STEPS
        flags += "--global-batch-size", args.batch, "--micro-batch-size", args.micro_batch
        run = self._bench.train(kind, *flags, module="benchmarks.gpu_check.timed_run", most=120)
        self.milliseconds[kind] = json.loads((self._bench.folder / kind / "operations.json").read_text())
        if run.summary["skipped"]:
            raise Failed("the loss or the gradient was not finite")
        rate = statistics.median(line["tokens_per_s"] for line in run.lines[1:-1])
        if kind == PLAIN:
            self._plain_rate = rate
        summary, flops = run.summary, rate * flops_per_token(self._source.spec, lengths)
        precision = summary["settings"]["precision"]
        peak = dense_peak(summary["device"], precision)
        return (
            f"{rate:,.0f} tokens/s in {precision}, {flops / 1e12:.3g} TFLOP/s, "
            f"MFU {f'{flops / peak:.1%}' if peak else 'unknown for this card'}, "
            f"{format_bytes(summary['ranks'][0]['peak_bytes'])}, {summary['providers']['attention']} attention"
        )

    def pytorch(self) -> str:
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise Skipped("PyTorch and transformers are not both installed")
        import torch

        if not torch.backends.cuda.is_built():
            raise Skipped("this PyTorch was built without CUDA")
        args, config = self._args, self._bench.folder / "config.json"
        config.write_text(json.dumps(dict(self._source.config)))
        flags = "--model", config, "--rows", self._rows(PLAIN)[0], "--device", "cuda", "--bf16", "--steps", 3
        flags += "--batch", args.batch, "--micro-batch", args.micro_batch
        result = json.loads(self._bench.run("benchmarks.torch_peer", *flags, most=120))
        rate = result["tokens_per_s"]
        ratio = f"; hpcopt is {self._plain_rate / rate:.2f}x as fast" if self._plain_rate else ""
        return f"{rate:,.0f} tokens/s with bf16 autocast, {format_bytes(result['peak_bytes'])}{ratio}"
