"""Chats get the ids of transformers' `apply_chat_template`, also from the files that an export writes."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, models, normalizers
from transformers import AutoTokenizer, GenerationConfig

from hpcopt.data.tokenizer.tokenizer import load_tokenizer
from tests.data.helpers import BYTES, PROSE, model_folder, rows_of, target_texts
from tests.data.templates import MARKED, QWEN3, TEMPLATES, chat

CHATS = [
    chat("What is 12 + 30?", "It is 42."),
    chat(" Café?\n", "\nYes,  中 too. ", "And then?", "<think>Hm.</think>Nothing.", system="Be brief."),
]


def hub_folder(name):
    return Path(snapshot_download(f"HuggingFaceTB/{name}", allow_patterns=["*.json", "*.jinja"]))


def exported(tokenizer, folder):
    folder.mkdir(exist_ok=True)
    for name, text in tokenizer.files().items():
        (folder / name).write_text(text, "utf-8")
    return AutoTokenizer.from_pretrained(folder)


def assert_same_chats(ours, theirs):
    rows = rows_of([{"messages": messages} for messages in CHATS], tokenizer=ours)
    assert [tokens for tokens, _ in rows] == theirs.apply_chat_template(CHATS)["input_ids"]
    prompt = theirs.apply_chat_template(chat("Hi"), add_generation_prompt=True)["input_ids"]
    assert ours.encode_prompt("Hi", chat=True) == prompt
    return rows


@pytest.mark.parametrize("style", ["bytes", "word mark"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_each_familys_template(name, style, tmp_path):
    ours = load_tokenizer(model_folder(tmp_path, TEMPLATES[name][0], style))
    assert_same_chats(ours, AutoTokenizer.from_pretrained(tmp_path))


def test_tools_and_their_calls(tmp_path):
    ours = load_tokenizer(model_folder(tmp_path, QWEN3))
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "é", "arguments": {"b": 1}}}],
    }
    row = {"messages": [*chat("Go"), call], "tools": [{"name": "é", "description": "a < b"}]}
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(row["messages"], tools=row["tools"])
    assert rows_of([row], tokenizer=ours)[0][0] == theirs["input_ids"]


def test_smollm2_has_the_targets_that_generation_markers_give(tmp_path):
    folder = hub_folder("SmolLM2-135M-Instruct")
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    unmarked = assert_same_chats(ours, theirs)[1]
    (tmp_path / "t.jinja").write_text(MARKED)
    (marked,) = rows_of([{"messages": CHATS[1]}], tokenizer=load_tokenizer(folder, str(tmp_path / "t.jinja")))
    mask = theirs.apply_chat_template(CHATS[1], chat_template=MARKED, return_assistant_tokens_mask=True)
    assert unmarked == marked
    assert [int(label != -100) for label in marked[1]] == mask["assistant_masks"]


def test_a_base_model_exported_with_a_borrowed_template_stops_at_the_end_of_a_turn(tmp_path):
    ours = load_tokenizer(hub_folder("SmolLM2-135M"), "HuggingFaceTB/SmolLM2-135M-Instruct")
    theirs = exported(ours, tmp_path)
    rows = assert_same_chats(ours, theirs)
    assert target_texts(rows[0][1], ours) == ["It is 42.<|im_end|>"]
    stops = GenerationConfig.from_pretrained(tmp_path).eos_token_id
    assert theirs.convert_ids_to_tokens(stops) == ["<|endoftext|>", "<|im_end|>"]


@pytest.mark.parametrize("name", ["tiny", "SmolLM2-135M"])
def test_a_long_text_has_the_ids_of_the_exported_tokenizer(name, tmp_path):
    ours, text = BYTES if name == "tiny" else load_tokenizer(hub_folder(name)), PROSE * 1500
    theirs = exported(ours, tmp_path)
    assert rows_of(text, "a.txt", ours)[0][0] == [*theirs(text)["input_ids"], theirs.eos_token_id]


@pytest.mark.parametrize("legacy", [None, False, True])
@pytest.mark.parametrize("add_bos_token", [False, True])
def test_llamas_config_against_its_tokenizer_file(tmp_path, legacy, add_bos_token):
    pieces = ["<unk>", "<s>", "</s>", "\u2581", "a", "b", "\u2581a", "\u2581b"]
    merges = [("\u2581", "a"), ("\u2581", "b")]
    saved = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges, byte_fallback=True))
    saved.normalizer = normalizers.Sequence(
        [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
    )
    saved.add_special_tokens(pieces[:3])
    saved.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    config |= {"add_bos_token": add_bos_token} | ({} if legacy is None else {"legacy": legacy})
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in ("a b", " a", "a</s>b", "<s> a  b"):
        assert ours.encode(text) == theirs(text)["input_ids"]
    assert any("add_bos_token" in warning for warning in ours.warnings) == add_bos_token


def published(name, tmp_path):
    """With a template that TRL keeps a copy of, and a token for each of its markers."""
    source = (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    tokenizer = Tokenizer.from_file(file := str(model_folder(tmp_path, source) / "tokenizer.json"))
    tokenizer.add_special_tokens(sorted(set(re.findall(r'<\|[\w"]+\|?>|<\w+\|>', source))))
    tokenizer.save(file)
    return load_tokenizer(tmp_path)


CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "f", "arguments": {"b": 1}}}],
}
WITH_A_TOOL = [
    *chat("Go"),
    CALL,
    {"role": "tool", "name": "f", "content": "R"},
    {"role": "assistant", "content": "A"},
]
REASONED = [*chat("Q", "A", "Why?"), {"role": "assistant", "content": "So.", "thinking": "Hm."}]
FINAL = "<|channel|>final<|message|>"
GEMMAS_CALL = ["<|tool_call>call:f{b:1}<tool_call|><|tool_response>", "A<turn|>"]


@pytest.mark.parametrize(
    ("name", "messages", "targets", "stop"),
    [
        (
            "gptoss",
            REASONED,
            [
                f"{FINAL}A<|end|>",
                f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{FINAL}So.<|return|>",
            ],
            "<|return|>",
        ),
        (
            "gptoss",
            WITH_A_TOOL,
            [' to=functions.f<|channel|>commentary json<|message|>{"b": 1}<|call|>', f"{FINAL}A<|return|>"],
            "<|return|>",
        ),
        ("qwen3_5_think", REASONED, ["A<|im_end|>", "Hm.\n</think>\n\nSo.<|im_end|>"], "<|im_end|>"),
        ("gemma4", WITH_A_TOOL, GEMMAS_CALL, "<turn|>"),
        ("gemma4_v10", WITH_A_TOOL, GEMMAS_CALL, "<turn|>"),
    ],
)
def test_the_newest_published_templates(tmp_path, name, messages, targets, stop):
    ours = published(name, tmp_path)
    [(tokens, labels)] = rows_of([{"messages": messages}], tokenizer=ours)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    named_both_ways = [m | {"reasoning_content": m["thinking"]} if "thinking" in m else m for m in messages]
    assert tokens == theirs.apply_chat_template(named_both_ways)["input_ids"]
    assert target_texts(labels, ours) == targets
    assert theirs.convert_ids_to_tokens(list(ours.stop_tokens)) == ["</s>", stop]
