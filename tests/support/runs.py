"""Small models, small data, and training runs on the test cluster."""

import json
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import h5py
import numpy as np

from hpcopt.config.settings import Settings
from hpcopt.families.hf_config import ARCHITECTURES

VOCAB = 67


def small_config(family="llama", **changes):
    """Awkward on purpose: the vocabulary is prime, and heads x head_dim is not the hidden size."""
    return {
        "model_type": family,
        "architectures": [ARCHITECTURES[family]],
        "vocab_size": VOCAB,
        "hidden_size": 40,
        "intermediate_size": 88,
        "num_hidden_layers": 3,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 8,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
        **({"sliding_window": 9} if family == "mistral" else {}),
        **changes,
    }


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def counting_rows(rows=48, longest=24, seed=0):
    """Rows of uneven length that a model can learn; some begin with a prompt that is no target."""
    random = np.random.default_rng(seed)
    for _ in range(rows):
        ids = ((random.integers(VOCAB) + 3 * np.arange(random.integers(3, longest + 1))) % VOCAB).tolist()
        prompt = int(random.integers(len(ids) // 2 + 1))
        yield {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def counting_pairs(pairs=24, seed=0):
    """The chosen answer counts on from the prompt, and the rejected one is random."""
    random = np.random.default_rng(seed)
    for _ in range(pairs):
        prompt, chosen, rejected = random.integers(1, 11, 3).tolist()
        ids = ((random.integers(VOCAB) + 3 * np.arange(prompt + chosen)) % VOCAB).tolist()
        wrong = random.integers(VOCAB, size=rejected).tolist()
        yield {"prompt_ids": ids[:prompt], "chosen_ids": ids[prompt:], "rejected_ids": wrong}


def read_tensors(path, group="/"):
    """Every fp32 dataset under a group of a checkpoint, read by h5py alone."""
    tensors = {}

    def visit(name, item):
        if isinstance(item, h5py.Dataset) and item.dtype == np.float32:
            tensors[name] = item[()]

    with h5py.File(path, "r") as file:
        file[group].visititems(visit)
    return tensors


def assert_same_bits(left, right):
    assert left and left.keys() == right.keys()
    for name in left:
        np.testing.assert_array_equal(left[name], right[name], err_msg=name)


@dataclass
class Run:
    folder: Path

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def column(self, name):
        return [line[name] for line in self.metrics]

    @property
    def checkpoints(self):
        return sorted((self.folder / "checkpoints").glob("*.h5"))

    def tensors(self, group="/"):
        return read_tensors(self.checkpoints[-1], group)


def _train(world, values):
    from hpcopt.training.run import train

    train(Settings.of(**values), world, quiet=True)


class Trainer:
    """Ten AdamW steps of a small model from scratch, unless told otherwise. A setting of None is left open."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        self._numbers = count()
        self.defaults = {
            "model": self.model(),
            "from_scratch": True,
            "data": (write_rows(folder / "rows.jsonl", counting_rows()),),
            "seq_len": 24,
            "global_batch_size": 6,
            "max_steps": 10,
            "optimizer": "adamw",
            "lr_schedule": "cosine",
            "learning_rate": 3e-3,
            "val_split": 0.15,
            "async_save": False,
            "device": "cpu",
            "threads": 1,
            "tp": 1,
            "pp": 1,
        }

    def model(self, family="llama", **changes):
        return write_config(self.folder / f"model-{next(self._numbers)}", small_config(family, **changes))

    def settings(self, **values):
        values = {"output_dir": self.folder / f"run-{next(self._numbers)}", **self.defaults, **values}
        return {name: str(v) if isinstance(v, Path) else v for name, v in values.items() if v is not None}

    def __call__(self, ranks=1, env=None, **values):
        values = self.settings(**values)
        self.cluster.run(ranks, _train, values, env=env)
        return Run(Path(values["output_dir"]))


def marked_answers(count):
    """Of `counting_pairs`, the chosen answer as a good one, or every third time the rejected as a bad one."""
    for number, pair in enumerate(counting_pairs(count)):
        prompt, answer = pair["prompt_ids"], pair["chosen_ids" if number % 3 else "rejected_ids"]
        yield {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer, "label": number % 3 > 0}
