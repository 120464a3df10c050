"""What saving and loading ask of a file system, and how long training stands still.

python -m benchmarks.checkpoints count    the writes, reads and messages of two large jobs, and predicted times
python -m benchmarks.checkpoints read     the bytes that 4 replicas read on starting and on resuming (10 GiB of memory)
python -m benchmarks.checkpoints stall    a background save against a blocking one
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.measure import GIB, MPIRUN, SMOLLM2, run, write_random_rows
from hpcopt.comm.group import Group
from hpcopt.config.settings import Settings
from hpcopt.engine.readers import bands
from hpcopt.engine.sizing import make_job
from hpcopt.hdf5.writer import FileLayout
from hpcopt.layout.buffers import FP32
from hpcopt.layout.job import Job, RankSpec
from hpcopt.layout.stripes import Stripes, stripe_elements
from hpcopt.store.hf.source import find_model
from hpcopt.store.striping import Datasets, pieces
from hpcopt.system.console import Display
from hpcopt.training.run import train
from hpcopt.training.setup.session import open_session

MIB = 1 << 20
LARGE_JOBS = (
    ("llama-3.1-8b", 64, {"tp": 2, "pp": 1}, 100e9),
    ("llama-3.1-70b", 512, {"tp": 4, "pp": 8}, 1e12),
)
"""Model, ranks, layout and tokens."""
DISK, NETWORK, DEVICE_COPY = 20e9, 5e9, 10e9
"""Assumed bytes a second: of the file system in all, of MPI for each rank, and between a GPU and its host."""
PIECE_SECONDS, DRAWN = 100e-6, 80e6
"""Assumed: Python's time for one message, and the random weights that a core draws in a second."""
CORES, STAT_SECONDS = 8, 0.5e-3
"""Assumed: a rank's cores, and the file system's time for one `stat`."""
TOKENISED, INDEXED, OPENED, PART = 0.4e6, 500e6, 900e9, 33e6
"""Measured on a Zen 3: tokens a second for a core, a rank and the job, and the tokens in one part."""


def count(job: Job) -> None:
    ranks, datasets = job.grid.size, Datasets(job)
    stripes = Stripes(FileLayout(dict(datasets.shapes()), FP32, None).data, ranks, stripe_elements())
    writes = [stripe.scaled(4) for rank in range(ranks) for stripe in stripes.of(rank)]
    large = [write for write in writes if write.size >= 4 * MIB and write.start % (4 * MIB) == 0]
    total = sum(write.size for write in writes) + 4 * stripes.data.start
    print(
        f"  a save: {total / 1e9:.1f} GB in {len(writes) + 1:,} writes; {len(large):,} are aligned and of 4 MiB, "
        f"with {sum(write.size for write in large) / total:.4%} of the bytes"
    )
    # Under ZeRO a rank sends all that it holds.
    part = RankSpec(job, job.grid.position(0))
    sent = list(pieces(part, datasets, stripes))
    print(
        f"  rank 0 sends {len(sent):,} messages of {4 * sum(p.span.size for p in sent) / len(sent) / 1024:,.0f} KiB"
    )
    plan = list(bands([tensor for block in job.whole_table.trained for tensor in block.tensors], ranks))
    sizes = [4 * band.rows.size * band.tensor.row_size for band in plan]
    weights, share = sum(sizes), max(Counter(band.reader for band in plan).values())
    print(
        f"  the weights: {len(plan):,} reads of {weights / len(plan) / MIB:.2f} MiB in fp32, at most {share} a rank"
    )

    def exchange(nbytes: float, messages: float) -> float:
        return nbytes / DEVICE_COPY + nbytes / NETWORK + 2 * messages * PIECE_SECONDS

    held = part.table.tensors
    wanted = sum(bool(held[b.tensor.name].box[0].overlap(b.rows).size) for b in plan if b.tensor.name in held)
    shard, stall = exchange(4 * part.table.size("trained"), wanted), exchange(total / ranks, len(sent))
    predicted = {
        "random weights": weights / 4 / ranks / DRAWN + shard + stall / len(datasets.specs),
        "a bf16 model": weights / 2 / DISK + shard + stall / len(datasets.specs),
        "blocking save": stall + total / DISK,
        "stall of a background save": stall,
        "resume": total / DISK + shard + stall,
    }
    print("  predicted:", "; ".join(f"{name} {seconds:.1f} s" for name, seconds in predicted.items()))
    print(f"  a background save holds {stripes.turns * 4 * MIB / GIB:.2f} GiB a rank")


def count_large_jobs() -> None:
    for model, ranks, layout, tokens in LARGE_JOBS:
        values = {"device": "cuda", "precision": "bf16", "zero": True, "global_batch_size": 2 * ranks}
        job = make_job(find_model(model).spec, Settings.of(model=model, **values, **layout), ranks)
        print(f"{model} on {ranks} ranks, tp {job.grid.tp} x pp {job.grid.pp} x dp {job.grid.dp}, --zero")
        count(job)
        print(
            f"  predicted for {tokens:,.0f} tokens: tokenising {tokens / TOKENISED / CORES / ranks / 60:.1f} min; "
            f"indexing {tokens / INDEXED / ranks:.1f} s; opening {tokens / OPENED + tokens / PART * STAT_SECONDS:.1f} s"
        )


def _common(folder: Path, model: str, length: int) -> dict[str, object]:
    rows = write_random_rows(folder / "rows.jsonl", 64, length, find_model(model).spec.vocab)
    return {"model": model, "data": (str(rows),), "seq_len": length, "val_split": 0.0, "device": "cpu"}


def read_on_ranks(folder: Path, model: str) -> None:
    """The kernel's count of all that the ranks read while they set up, whatever the file."""
    world = Group.world()
    common = world.once(lambda: _common(folder, model, 8)) | {"tp": 1, "pp": 1, "global_batch_size": 4}
    stored = world.once(lambda: sum(p.stat().st_size for p in find_model(model, True).weight_files()))

    def bytes_read(values: dict[str, object]) -> float:
        before = psutil.Process().io_counters().read_chars
        with open_session(Settings.of(**values), world, Display(False)) as session:
            after = psutil.Process().io_counters().read_chars
            session.engine.close()
            session.engine.ranks.free()
        return world.sum([after - before])[0]

    cases = {
        "full": {"zero": False},
        "--zero-stage 3, bf16": {"zero_stage": 3, "precision": "bf16"},
        "lora": {"method": "lora"},
    }
    for number, (name, values) in enumerate(cases.items()):
        values = common | values | {"max_steps": 2, "output_dir": str(folder / str(number))}
        train(Settings.of(**values, stop_after=1), world, quiet=True)
        saved = next((folder / str(number)).glob("checkpoints/*.h5")).stat().st_size + stored * (
            name == "lora"
        )
        loaded = bytes_read(values | {"output_dir": str(folder / "new")})
        resumed = bytes_read(values | {"resume": "auto"})
        if world.rank == 0:
            print(
                f"{name}: loading read {loaded / stored:.3f} x {stored / MIB:,.0f} MiB, "
                f"resuming {resumed / saved:.3f} x {saved / MIB:,.0f} MiB"
            )


def stall(folder: Path, model: str, zero_stage: int) -> None:
    """Sequences are short, so that the probe adds little to a blocking save."""
    rows = _common(folder, model, 64)["data"][0]
    flags = "--device cpu --seq-len 64 --val-split 0 --global-batch-size 2 --tp 1 --pp 1"
    flags += f" --zero-stage {zero_stage} --max-steps 17 --save-every 4 --keep-checkpoints 1"
    words = (MPIRUN, "-n", 2, sys.executable, "-m", "hpcopt.train", "--model", model, "--data", rows)
    stalls, periods = [], []
    for how in ("--no-async-save", "--async-save"):
        with tempfile.TemporaryDirectory(dir=folder) as output:
            run(*words, *flags.split(), how, "--output-dir", output)
            lines = [json.loads(line) for line in Path(output, "metrics.jsonl").read_text().splitlines()]
        stalls.append(statistics.median(line["save_s"] for line in lines[:-1] if "save_s" in line))
        periods.append(statistics.median(sum(x["step_s"] for x in lines[i : i + 4]) for i in (4, 8, 12)))
    print(
        f"blocking {stalls[0]:.3f} s, background {stalls[1]:.3f} s ({stalls[1] / stalls[0]:.1%}); "
        f"the 4 steps after a save take {periods[0]:.2f} s and {periods[1]:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["count", "read", "stall"])
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--zero-stage", type=int, default=0, help="for stall")
    parser.add_argument("--on-ranks", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.what == "count":
        count_large_jobs()
    elif args.on_ranks:
        read_on_ranks(args.on_ranks, args.model)
    else:
        with tempfile.TemporaryDirectory() as folder:
            if args.what == "stall":
                stall(Path(folder), args.model, args.zero_stage)
            else:
                again = ("-m", "benchmarks.checkpoints", *sys.argv[1:], "--on-ranks", folder)
                print(run(MPIRUN, "-n", 4, sys.executable, *again), end="")


if __name__ == "__main__":
    main()
