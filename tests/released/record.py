"""Records what the release does: python -m tests.released.record [files] [flags] [keys] [settings]

Run it after adding a case. It runs the release's own code, so it cannot make a failing test pass.
"""

import json
import platform
import re
import shutil
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.released import files, names, settings
from tests.released.project import RELEASE, Project
from tests.support.cluster import cluster_at


@contextmanager
def _project(cluster):
    folder = Path(tempfile.gettempdir(), "project")  # Stored files hold this path.
    folder.mkdir()
    try:
        yield Project(cluster, folder)
    finally:
        shutil.rmtree(folder)


def _observe(cluster, work, *arguments):
    with _project(cluster) as project:
        return work(project, *arguments)


def _files(cluster):
    shutil.rmtree(RELEASE / "files", ignore_errors=True)
    (RELEASE / "files").mkdir(parents=True)
    _observe(cluster, files.write_all, RELEASE / "files")
    benchmark = RELEASE / "files" / "benchmark.json"
    benchmark.write_text(re.sub(rf"\b{re.escape(platform.node())}\b", "node0", benchmark.read_text()))
    return {
        **{name: _observe(cluster, files.after_checkpoint, name) for name in files.CHECKPOINTS},
        **{f"api {name}": _observe(cluster, files.after_api_state, name) for name in files.API},
        "tokens": _observe(cluster, files.after_tokens),
        "plan": _observe(cluster, files.after_plan),
    }


def _flags(cluster):
    return {f"{c} {name}": facts for c in names.COMMANDS for name, facts in names.flags(cluster, c).items()}


def _keys(cluster):
    return {name: names.keys(_observe(cluster, output)) for name, output in names.OUTPUTS.items()}


def _settings(cluster):
    """Each case keeps only what differs from the defaults."""
    found = {name: _observe(cluster, settings.outcome, name) for name in settings.CASES}
    defaults = found["defaults"]["settings"]
    for name, case in found.items():
        assert (case["status"] == 2) == name.startswith("refused"), (name, case)
        if name != "defaults" and "settings" in case:
            case["settings"] = {
                key: value for key, value in case["settings"].items() if value != defaults[key]
            }
    return found


def main():
    parts = {"files": _files, "flags": _flags, "keys": _keys, "settings": _settings}
    with cluster_at(RELEASE.name) as cluster:
        for part in sys.argv[1:] or parts:
            lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in parts[part](cluster).items())
            (RELEASE / f"{part}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
