"""`hpcopt export`."""

import argparse
import shlex
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from hpcopt.cli.flags import add_run, flag_adder
from hpcopt.comm.mpi import launched_as
from hpcopt.data.tokenizer.files import VOCABULARY
from hpcopt.errors import EXIT_DONE, InputError
from hpcopt.layout.buffers import PRECISIONS, counted, format_bytes
from hpcopt.store.end_of_turn import runs_on_in_peft
from hpcopt.store.hf import sentencepiece
from hpcopt.store.hf.export import SHARD_BYTES, Exported, export, shard_size
from hpcopt.store.hf.peft_adapter import OWN_BASE
from hpcopt.store.hf.quantised import CONFIG_KEY
from hpcopt.store.trained_model import TrainedModel, open_model
from hpcopt.system.console import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    add = flag_adder(parser)
    add("--to DIR", "the folder to make; never overwritten", required=True)
    add(
        "--merge",
        "write a whole model with the adapters added in, not an adapter (default: only for QLoRA)",
        action=argparse.BooleanOptionalAction,
    )
    add(
        "--dtype",
        "type of the weights (default: auto, the model's own where that changes no value, else fp32)",
        choices=["auto", *PRECISIONS],
        default="auto",
    )
    add(
        "--max-shard-size SIZE",
        "the most weights in one file of a whole model (default: %(default)s)",
        default=f"{SHARD_BYTES // 10**9}GB",
    )


def run(args: argparse.Namespace) -> int:
    if (tasks := launched_as()[1]) > 1:
        raise InputError(f"export is one process, and {tasks} were started. Run it without mpirun or srun.")
    if not args.to:
        raise InputError("--to is empty; is a shell variable unset? Give it a folder.")
    if Path(args.to).suffix.lower() == ".gguf":
        raise InputError(
            "export writes a folder, not a GGUF file.",
            f"Run `hpcopt export {shlex.quote(args.run)} --merge --to DIR`, and then llama.cpp's "
            f"`python convert_hf_to_gguf.py DIR --outfile {shlex.quote(args.to)}`.",
        )
    most = shard_size(args.max_shard_size)
    # As an exception, a cancelled job still removes its unfinished folder.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with (
            open_model(args.run, args.base, verify=False, revision=args.run_revision) as model,
            progress_bar("Exporting") as progress,
        ):
            result = export(model, Path(args.to), args.merge, args.dtype, most, progress)
    finally:
        signal.signal(signal.SIGTERM, before)
    print(*_describe(model, result, args.to), sep="\n")
    return EXIT_DONE


def _describe(model: TrainedModel, result: Exported, target: str) -> Iterator[str]:
    types = " and ".join(name for name, dtype in PRECISIONS.items() if dtype in result.dtypes)
    yield f"Model: {model.description}"
    yield (
        f"Wrote {'a PEFT adapter' if result.adapter else 'a whole model'} to {target}: "
        f"{format_bytes(result.nbytes)} of {types} weights in {counted(result.files, 'file')}"
    )
    if result.copied:
        yield f"  {counted(result.copied, 'tensor')} of parts that hpcopt does not train came from the original"
    if model.config.get(CONFIG_KEY) and not result.adapter:
        yield f"  it is not quantised, and its config.json has no {CONFIG_KEY}"
    if result.closed:
        yield f"  it is as private as its source; `chmod go+rx {shlex.quote(target)}` opens it to other users"
    if result.rounded:
        yield "  weights were rounded, which can undo a small fine-tune; `hpcopt eval` on the export shows how much"
    if not result.adapter and model.settings.method == "qlora":
        yield "  it is the model that QLoRA trained, on its base in NF4; --no-merge writes the adapter alone"
    if result.adapter and model.settings.from_scratch:
        yield f"  its base was made from a seed, so that is written too, in {Path(target, OWN_BASE)}"
    if result.adapter and model.settings.method == "qlora":
        yield "  it was trained on the base in NF4, and gives other answers on the base as it is stored"
    if result.adapter and model.settings.token_rows:
        yield f"  it holds the rows of {counted(len(model.settings.token_rows), 'token')}, as trainable_token_indices"
    if result.adapter and model.has_two_classes:
        yield "  it has each tensor twice, for the text and the multimodal class; PEFT warns of the half it skips"
    if result.adapter and runs_on_in_peft(model):
        yield "  PEFT stops only on the base's end token, which this run did not train; use --merge for chats"
    if sentencepiece.is_missing(model.files):
        yield "  it has no tokenizer.model; for llama.cpp, copy that from the original model if it has one"
    if VOCABULARY not in model.files:
        yield "  it has no tokenizer, because the model came with none"
