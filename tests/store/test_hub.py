"""Models from the hub, through the real client and a stand-in server on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from hpcopt.store.hf.source import INDEX_FILE, SINGLE_FILE
from tests.data.helpers import stored_rows
from tests.support.runs import counting_rows, small_config, write_rows

NAME, OLD, NEW = "some/model", "a" * 40, "b" * 40
BARE = {"config.json": json.dumps(small_config("llama")), "tokenizer.json": "{}"}
INSTRUCT = BARE | {"tokenizer_config.json": "{}", "chat_template.jinja": "old", SINGLE_FILE: "weights"}
FIND = """
import json, sys
from hpcopt.data.tokenizer.files import TEMPLATE, model_files
from hpcopt.errors import InputError
from hpcopt.store.hf.source import find_model
try:
    source = find_model(**json.loads(sys.argv[1]))
    weights = [file.name for file in source.weight_files()] if "weights" in sys.argv[1] else []
    print(json.dumps([source.revision, model_files(source.folder).get(TEMPLATE), *weights]))
except InputError as error:
    print(json.dumps(str(error)))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if NAME not in path:
            return self.answer(404, "")
        hub.requests += 1
        _, kind, revision, *rest = [*path.partition(NAME)[2].split("/", 3), "", "main"]
        commit = revision if revision in hub.commits else list(hub.commits)[-1]
        files = hub.commits[commit]
        if kind == "resolve":
            text = files.get(rest[0])
            missing = {"X-Error-Code": "EntryNotFound"} if text is None else {}
            headers = {"X-Repo-Commit": commit, "ETag": f'"{digest(text or "")}"'} | missing
            return self.answer(404 if missing else 200, text or "", headers)
        tree = [{"type": "file", "path": n, "size": len(t), "oid": digest(t)} for n, t in files.items()]
        info = {"id": NAME, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.answer(200, json.dumps(tree if kind == "tree" else info))

    do_HEAD = do_GET

    def answer(self, status, text, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(text), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.home, self.commits, self.requests = home, {OLD: INSTRUCT}, 0

    def cache(self, files):
        repository = self.home / "hub/models--some--model"
        for name, text in (
            {f"snapshots/{OLD}/{n}": t for n, t in files.items()} | {"refs/main": OLD}
        ).items():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            (repository / name).write_text(text)

    def python(self, *words, offline=False):
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_HOME": str(self.home), "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}"}
        env |= {"HF_HUB_OFFLINE": str(int(offline)), "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        return subprocess.run([sys.executable, *words], env=env, capture_output=True, text=True, timeout=120)

    def find(self, offline=False, **arguments):
        done = self.python("-c", FIND, json.dumps({"name": NAME, **arguments}), offline=offline)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.long
def test_a_partial_snapshot_is_completed_at_its_own_commit_and_then_needs_no_network(hub):
    hub.cache(BARE)
    hub.commits[NEW] = INSTRUCT | {"chat_template.jinja": "new"}
    assert hub.find(weights=True) == [OLD, "old", SINGLE_FILE]
    hub.requests = 0
    assert hub.find(weights=True) == [OLD, "old", SINGLE_FILE]
    assert not hub.requests


@pytest.mark.long
def test_a_commit_is_found_after_the_repository_has_moved_on(hub):
    hub.commits[NEW] = INSTRUCT | {"chat_template.jinja": "new"}
    assert hub.find() == [NEW, "new"]
    assert hub.find(revision=OLD) == [OLD, "old"]


@pytest.mark.long
def test_a_resume_uses_the_commit_that_the_run_began_with(hub, tmp_path):
    hub.commits[OLD] = {"config.json": json.dumps(small_config())}
    words = f"-m hpcopt.train --model {NAME} --from-scratch --seq-len 24 --max-steps 2 --device cpu".split()
    words += ["--data", write_rows(tmp_path / "rows.jsonl", counting_rows())]
    words += ["--output-dir", tmp_path / "run", "--resume", "auto"]
    assert hub.python(*words, "--stop-after", "1").returncode == 75
    hub.commits[NEW] = {"config.json": json.dumps(small_config(num_hidden_layers=2))}
    shutil.rmtree(tmp_path / "hub")
    done = hub.python(*words)
    assert done.returncode == 0 and "Resuming after step 1" in done.stdout, done.stderr


@pytest.mark.long
def test_a_revision_is_trained_on_in_place_of_the_newest(hub, tmp_path):
    hub.commits[OLD] = {"config.json": json.dumps(small_config(num_hidden_layers=1))}
    hub.commits[NEW] = {"config.json": json.dumps(small_config())}
    words = f"-m hpcopt plan --model {NAME} --from-scratch --device cpu --json --revision {OLD}".split()
    figures = json.loads(hub.python(*words).stdout)
    assert figures["stages"][0]["layers"] == [0, 1] and f"--revision {OLD}" in figures["command"]
    words = [*figures["command"].split()[1:], "--max-steps", "1", "--output-dir", tmp_path / "run"]
    words += ["--data", write_rows(tmp_path / "rows.jsonl", counting_rows())]
    done = hub.python("-m", "hpcopt", *words, offline=True)
    assert done.returncode == 0 and f"is commit {OLD}" in done.stdout, done.stderr


@pytest.mark.long
def test_an_offline_node_refuses_a_copy_that_may_lack_the_chat_template(hub):
    hub.cache(BARE)
    refusal = hub.find(offline=True)
    assert "lacks tokenizer_config.json, chat_template.jinja," in refusal and f"hf download {NAME}" in refusal
    hub.cache({"tokenizer_config.json": "{}"})
    assert "lacks chat_template.jinja," in hub.find(offline=True)
    hub.cache({"tokenizer_config.json": json.dumps({"chat_template": "own"})})
    assert hub.find(offline=True) == [OLD, "own"]
    refusal = hub.find(offline=True, weights=True)
    assert f"hf download {NAME}" in refusal and "--from-scratch" not in refusal
    hub.cache({"tokenizer_config.json": "{}", ".gitattributes": ""})
    assert hub.find(offline=True) == [OLD, None]


def test_only_the_listed_shards_are_fetched(hub):
    hub.cache(BARE)
    index = json.dumps({"weight_map": {"a": "model-1.safetensors"}})
    hub.commits[OLD] = BARE | {INDEX_FILE: index, "model-1.safetensors": "1", "consolidated.safetensors": "2"}
    assert hub.find(weights=True) == [OLD, None, "model-1.safetensors"]
    assert not list(hub.home.rglob("consolidated*"))


@pytest.mark.long
def test_a_repository_of_pickles_is_not_fetched_and_says_how_to_convert_them(hub):
    hub.commits[OLD] = BARE | {"pytorch_model-00001-of-00002.bin": "pickle"}
    refusal = hub.find(weights=True)
    assert "save_pretrained" in refusal and "--from-scratch" not in refusal
    assert not list(hub.home.rglob("*.bin"))


@pytest.mark.long
def test_a_data_set_is_read_without_its_test_split_and_then_from_the_cache(hub, tmp_path):
    def rows(count):
        return "".join(json.dumps({"text": f"Row {n} of {count}."}) + "\n" for n in range(count))

    hub.commits[OLD] = {
        "README.md": "About.",
        "a/train.jsonl": rows(3),
        "a/test.jsonl": rows(5),
        "b/train.jsonl": rows(7),
    }
    hub.commits[NEW] = hub.commits[OLD] | {"b/train.jsonl": rows(11)}

    def prepared(entry, offline=False):
        (output := tmp_path / "tokens.h5").unlink(missing_ok=True)
        done = hub.python(
            "-m", "hpcopt", "prepare", "--data", f"hf://datasets/{entry}", "--output", output, offline=offline
        )
        return len(stored_rows(output)) if done.returncode == 0 else done.stderr

    assert prepared(f"{NAME}/a") == 3 and not list(hub.home.glob("hub/*/snapshots/*/b"))
    assert prepared(NAME) == prepared(NAME, offline=True) == 14
    assert prepared(f"{NAME}@{OLD}/*/train.jsonl") == 10
    assert prepared(f"{NAME}/a/test.jsonl") == 5
    words = f"-m hpcopt.train --data hf://datasets/{NAME} --max-steps 2 --device cpu --resume auto".split()
    for more in (["--stop-after", "1"], []):
        done = hub.python(*words, "--output-dir", tmp_path / "run", *more)
    assert "Finished at step 2" in done.stdout, done.stderr
    assert "has no file that matches c" in prepared(f"{NAME}/c")
    assert "could not be fetched from the hub" in prepared("no/such")
    assert "Write hf://datasets/OWNER/NAME" in prepared("alone")
