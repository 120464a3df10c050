"""What is trained is what the row means: templates lose nothing in silence, and the data's switches are obeyed."""

import json
from datetime import datetime

import pytest

from hpcopt.data.tokenizer import Tokenizer, load_tokenizer
from hpcopt.errors import InputError
from hpcopt.layout.batch import NO_TARGET
from tests.data.helpers import model_folder, notes_of, rows_of, target_texts
from tests.data.templates import CHATML, MISTRAL, QWEN3, chat

END = "<|im_end|>"
CUTS_REASONING = CHATML.replace("m.content", "m.content.split('</think>')[-1].strip()")
LATE_SYSTEM = MISTRAL.replace("loop.index == last.question", "loop.last")
NO_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")
DATED = "{{ day | default(strftime_now('%Y-%m-%d')) }}\n" + CHATML
THOUGHT = "<think>\nTwice three.\n</think>\n\n6"
TOOL = {"type": "function", "function": {"name": "wind", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "wind", "arguments": {"town": "Ayr"}}}
CALLING = [*chat("Windy?"), {"role": "assistant", "content": None, "tool_calls": [CALL]}]
WRITTEN_CALL = '<tool_call>{"name": "wind", "arguments": {"town": "Ayr"}}</tool_call>'


@pytest.fixture
def read(tmp_path):
    """Gives each row's text, each row's targets, and the notes."""

    def read(rows, template=CHATML, **values):
        tokenizer = load_tokenizer(model_folder(tmp_path, template))
        stored = rows_of(rows, tokenizer=tokenizer, **values)
        texts = [tokenizer.decode(ids) for ids, _ in stored]
        targets = [target_texts(labels, tokenizer) for _, labels in stored]
        return texts, targets, notes_of(rows, tokenizer=tokenizer, **values)

    return read


@pytest.mark.parametrize(
    "answer", [{"content": THOUGHT}, {"content": "6", "reasoning_content": "Twice three."}]
)
def test_the_last_turns_reasoning_survives_a_template_that_cuts_it(read, answer):
    messages = [*chat("2*3?"), {"role": "assistant"} | answer]
    _, targets, notes = read([{"messages": messages}], CUTS_REASONING)
    assert targets == [[THOUGHT + END]] and "Warning" not in notes


def test_earlier_reasoning_is_only_counted(read):
    _, targets, notes = read([{"messages": chat("2*3?", THOUGHT, "Again?", THOUGHT)}], QWEN3)
    assert targets == [["6" + END, THOUGHT + END]]
    assert "earlier turns' reasoning the template drops: 1" in notes and "Warning" not in notes


def test_a_system_message_stands_where_inference_has_it(read):
    texts, targets, _ = read([{"messages": chat("Who?", "the cat", system="Be brief.")}], LATE_SYSTEM)
    assert texts == ["<s>[INST] Be brief.\n\nWho?[/INST] the cat</s>"] and targets == [[" the cat</s>"]]


def test_text_that_cannot_be_restored_is_warned_of_with_count_and_line(read):
    rows = [{"messages": chat("a", "b")}, *[{"messages": chat("a", "b", system="c")}] * 2]
    [warning] = [line for line in read(rows, NO_SYSTEM)[2].splitlines() if line.startswith("Warning")]
    assert "system messages' text" in warning and ": 2 (first" in warning and "line 2" in warning


def test_a_call_that_would_be_an_empty_answer_is_refused(read):
    with pytest.raises(InputError, match=r"line 1: the chat template of .* drops the tool calls"):
        read([{"messages": CALLING}])


def test_a_call_and_the_answer_after_it_are_targets(read):
    messages = [*CALLING, {"role": "tool", "content": "gale"}, {"role": "assistant", "content": "Yes."}]
    _, [[call, answer]], _ = read([{"messages": messages}], QWEN3)
    assert call == WRITTEN_CALL + END and answer.endswith("Yes." + END)


def test_a_pair_lists_its_tools(read):
    [text], _, _ = read([{"prompt": CALLING[:1], "completion": CALLING[1:], "tools": [TOOL]}], QWEN3)
    assert json.dumps([TOOL]) in text and WRITTEN_CALL in text


def test_chats_with_tools_take_the_tool_use_template_and_exports_keep_both(tmp_path):
    both = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": QWEN3}]
    exported = Tokenizer(load_tokenizer(model_folder(tmp_path, both)).files())
    rows = rows_of([{"messages": CALLING, "tools": [TOOL]}, {"messages": chat("a", "b")}], tokenizer=exported)
    with_tools, without = (exported.decode(ids) for ids, _ in rows)
    assert WRITTEN_CALL in with_tools and "<think>" not in without


def test_a_row_gives_the_template_its_date_and_a_run_keeps_its_own(tmp_path):
    tokenizer = load_tokenizer(model_folder(tmp_path, DATED))
    tokenizer.keep_date(datetime(2020, 2, 29).isoformat())
    rows = [{"messages": chat("a", "b"), "chat_template_kwargs": given} for given in ({"day": "May"}, None)]
    days = [tokenizer.decode(ids).split("<")[0].strip() for ids, _ in rows_of(rows, tokenizer=tokenizer)]
    assert days == ["May", "2020-02-29"]


@pytest.mark.parametrize(
    "switch", [{"label": False}, {"train": 0}, {"weight": 0}, {"correct": "False"}, {"split": "test"}]
)
@pytest.mark.parametrize("row", [{"prompt": "a", "completion": "bad"}, {"messages": chat("a", "bad")}])
def test_rows_that_say_so_are_left_out_and_counted(read, switch, row):
    _, targets, notes = read([{"prompt": "a", "completion": "good", "label": True}, row | switch])
    assert targets == [["good" + END]] and "rows left out" in notes and "line 2" in notes


def test_a_class_is_no_verdict(read):
    _, targets, notes = read(
        [{"prompt": "Spam?", "completion": "No", "label": False}, {"text": "a", "label": 0}]
    )
    assert len(targets) == 2 and "Warning: the column 'label' is ignored" in notes


@pytest.mark.parametrize("switch", [{"train": False}, {"training": False}, {"loss": False}, {"weight": 0}])
def test_messages_that_say_so_are_context(read, switch):
    messages = chat("a", "bad", "again", "good")
    messages[1] |= switch
    [text], targets, _ = read([{"messages": messages}])
    assert "bad" in text and targets == [["good" + END]]


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
def test_token_masks_choose_the_targets(name):
    [(_, labels)] = rows_of([{"input_ids": [5, 6, 7, 8], name: [0, 0, 1, 1]}])
    assert labels == [NO_TARGET, NO_TARGET, 7, 8]


def test_ignored_columns_and_keys_are_listed_once_and_switches_among_them_warned_of(read):
    messages = [{"role": "user", "content": "a", "mood": "calm"}, {"role": "assistant", "content": "b"}]
    notes = read([{"messages": messages, "id": f"n{n}", "approved": n > 0} for n in range(3)])[2]
    assert notes.count("'id'") == notes.count("'mood'") == notes.count("Warning") == 1
    assert "Warning: the column 'approved'" in notes


def test_named_columns_keep_the_system_column(read):
    row = {"system_prompt": "In French.", "q": "Hi", "a": "Salut"}
    [text], _, _ = read([row], prompt_column="q", completion_column="a")
    assert text.startswith("<|im_start|>system\nIn French.")


@pytest.mark.parametrize("flags", [{}, {"prompt_column": "prompt", "completion_column": "chosen"}])
def test_of_a_preference_pair_the_chosen_answer_is_trained_and_its_question_stands_once(read, flags):
    row = {"prompt": "Why?", "chosen": chat("Why?", "good"), "rejected": chat("Why?", "bad")}
    [text], targets, _ = read([row], **flags)
    assert text.count("Why?") == 1 and targets == [["good" + END]]


def test_lists_as_pandas_prints_them_are_chats(read):
    cells = "[{'role': 'system', 'content': 's'}\n {'role': 'user', 'content': 'q'}]", str(chat("q", "a")[1:])
    printed = read('prompt,completion\n"{}","{}"\n'.format(*cells), name="data.csv")
    assert printed[:2] == read([{"messages": chat("q", "a", system="s")}])[:2]
