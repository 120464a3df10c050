"""Rules of docs/architecture.md that the import contracts cannot check."""

import ast
import json
import shutil
from pathlib import Path

import pytest

import hpcopt
from hpcopt.strategy.choice import STRATEGIES
from tests.support import launch

PACKAGE = Path(hpcopt.__file__).parent


def compared_names(source):
    """The lines on which a strategy's name is compared, matched or used as a key."""

    def parts(node):
        if isinstance(node, ast.Compare):
            return [node.left, *node.comparators]
        if isinstance(node, ast.Dict):
            return filter(None, node.keys)
        return [node.value] if isinstance(node, ast.MatchValue) else ()

    found = (
        inner for node in ast.walk(ast.parse(source)) for part in parts(node) for inner in ast.walk(part)
    )
    return [node.lineno for node in found if isinstance(node, ast.Constant) and node.value in STRATEGIES]


@pytest.mark.parametrize(
    ("source", "lines"),
    [
        ('s.strategy == "sync"', [1]),
        ('name not in ("x", "async")', [1]),
        ('{"easgd": 1}[name]', [1]),
        ('match name:\n case "diloco": pass', [2]),
        ('plan(strategy="easgd")', []),
    ],
)
def test_comparisons_are_found(source, lines):
    assert compared_names(source) == lines


def test_no_strategy_is_known_by_name_outside_its_package_and_the_settings():
    files = [
        f for f in PACKAGE.rglob("*.py") if f.relative_to(PACKAGE).parts[0] not in ("strategy", "config")
    ]
    suspects = {
        file: text for file in files if any(f'"{name}"' in (text := file.read_text()) for name in STRATEGIES)
    }
    assert len(files) > 100
    assert [f"{file}:{line}" for file, text in suspects.items() for line in compared_names(text)] == []


DECLARATION = """
    logit_penalty: float = option(0.25, "weight of the logits' penalty", "X", bounds=FRACTION)
    note: str = option("none", "a remark on the run", "TEXT", resume=Resume.CARRY)
"""

USE = """
import argparse, json
from pathlib import Path
from hpcopt.cli import train
from hpcopt.cli.flags import read_settings
from hpcopt.config.layers import with_checkpoint
from hpcopt.config.rules import check_settings
from hpcopt.config.settings import Settings
from hpcopt.errors import InputError

parser = argparse.ArgumentParser()
train.add_arguments(parser)

def outcome(*words, saved=None):
    try:
        settings = read_settings(parser.parse_args(words))
        check_settings(settings)
        if saved:
            saved = Settings.from_json(saved)
            settings = with_checkpoint(settings, saved, Path("c.h5"), saved_replicas=1, ranks=1, diverged=False)
    except InputError as error:
        return error.cause
    return settings.restating(device="cpu").knowing(replicas=1).to_json()

first = outcome("--logit-penalty", "0.5", "--note", "a")
older = {key: value for key, value in outcome().items() if key not in ("logit_penalty", "note")}
print(json.dumps({
    "help": " ".join(parser.format_help().split()),
    "flag": first,
    "run file": outcome("--config", "run.toml"),
    "out of bounds": outcome("--logit-penalty", "1"),
    "resumed": outcome("--note", "b", saved=first),
    "changed": outcome("--logit-penalty", "0.1", saved=first),
    "from an older checkpoint": outcome(saved=older),
}))
"""


def test_a_new_setting_needs_only_its_declaration(tmp_path, monkeypatch):
    shutil.copytree(PACKAGE, tmp_path / "hpcopt")
    file, group = (
        tmp_path / "hpcopt/config/groups/optimizer.py",
        'class OptimizerConfig(SettingsGroup, group="optimizer"):',
    )
    file.write_text(file.read_text().replace(group, group + DECLARATION))
    (tmp_path / "run.toml").write_text("logit-penalty = 0.125")
    (tmp_path / "use.py").write_text(USE)
    monkeypatch.chdir(tmp_path)
    found = json.loads(launch.python(0, tmp_path / "use.py").stdout)
    assert "--logit-penalty X weight of the logits' penalty (default: 0.25)" in found["help"]
    assert (found["flag"]["logit_penalty"], found["flag"]["given"]) == (0.5, ["logit_penalty", "note"])
    assert found["run file"]["logit_penalty"] == 0.125
    assert found["out of bounds"] == "--logit-penalty is 1.0."
    assert (found["resumed"]["logit_penalty"], found["resumed"]["note"]) == (0.5, "b")
    assert found["changed"] == "--logit-penalty is 0.1, but c.h5 was trained with 0.5."
    assert found["from an older checkpoint"]["logit_penalty"] == 0.25
