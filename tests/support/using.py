"""Uses trained models as eval, generate and export do. Functions that take `world` run on the test cluster."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.numpy import load_file

from hpcopt.cli.main import main
from hpcopt.comm.group import Group
from hpcopt.config.settings import Settings
from hpcopt.inference import evaluate as evaluation
from hpcopt.inference.generate import Capacity, continuation, generating
from hpcopt.inference.loaded import open_on_ranks
from hpcopt.inference.sampling import Sampling
from hpcopt.store.hf.export import export
from hpcopt.store.trained_model import open_model
from hpcopt.system.console import Display

ON_CPU = {"device": "cpu", "threads": 1}
ADAPTERS = {"method": "lora", "lora_rank": 3, "lora_alpha": 6.0, "lora_targets": "all-linear"}


def exported(name, target, base=None, **options):
    with open_model(str(name), base and str(base)) as model:
        export(model, Path(target), **options)
    return Path(target)


def stored(folder):
    """Every tensor in a folder, read by the safetensors library."""
    return {name: x for file in Path(folder).glob("*.safetensors") for name, x in load_file(file).items()}


def _score(world, name, base, values):
    return evaluation.evaluate(name, base, Settings.of(**values), world, Display(loud=False))


def score(cluster, name, ranks=1, base=None, **values):
    return cluster.run(ranks, _score, str(name), base and str(base), ON_CPU | values)[0]


def _logits(world, name, tokens, prompt, values):
    with (
        open_on_ranks(name, None, world) as model,
        generating(model, Settings.of(**values), Capacity(1, prompt, len(tokens)), world, print) as generator,
    ):
        slot, fed = (
            generator.cache.reserve(len(tokens)),
            [tokens[:prompt], *([each] for each in tokens[prompt:])],
        )
        return np.stack([generator.next_logits([(slot, each)])[0] for each in fed])


def logits(cluster, name, tokens, prompt=1, ranks=1, **values):
    """After the prompt's last token and after each further one, through the KV cache."""
    return cluster.run(ranks, _logits, str(name), tokens, prompt, ON_CPU | values)[0]


def _greedy(world, name, prompt, count):
    with (
        open_on_ranks(name, None, world) as model,
        generating(
            model, Settings.of(**ON_CPU), Capacity(1, len(prompt), len(prompt) + count), world, print
        ) as own,
    ):
        return list(continuation(own, prompt, Sampling(count), ()))


def greedy(cluster, name, prompt, count):
    return cluster.run(1, _greedy, str(name), prompt, count)[0]


def _command(world, words):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(Group, "world", lambda: world),
        mock.patch("hpcopt.cli.export.launched_as", lambda: (0, world.size)),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        return main(words), out.getvalue(), err.getvalue()


def command(cluster, *words, ranks=1):
    """A command line on ranks that are up already: its status, and what all of them wrote to each stream."""
    statuses, outs, errs = zip(*cluster.run(ranks, _command, [*map(str, words)]), strict=True)
    assert len(set(statuses)) == 1
    return statuses[0], "".join(outs), "".join(errs)


def refusal(cluster, *words, ranks=1):
    status, _, err = command(cluster, *words, ranks=ranks)
    assert status == 2 and err.count("hpcopt: error:") == 1 and "Traceback" not in err, err
    return err


def answered(cluster, name, data, output, *flags, ranks=1):
    """`generate --data`: the lines of its output, and its counts."""
    words = "generate", name, "--data", data, "--output", output, "--json", "--device", "cpu", "--threads", 1
    status, out, err = command(cluster, *words, *flags, ranks=ranks)
    assert status == 0, err
    return [json.loads(line) for line in Path(output).read_text("utf-8").splitlines()], json.loads(out)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def base_model(train, family="llama", **changes):
    """A folder with weights in which no norm is still 1 and no bias 0."""
    run = train(model=train.model(family, **changes), max_steps=2, learning_rate=0.02, val_split=0.0)
    return exported(run.folder, run.folder / "model")
