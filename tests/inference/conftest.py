from pathlib import Path

import pytest

from tests.data.helpers import model_folder
from tests.inference.chats import ANSWERS, CHATML
from tests.support.runs import Trainer, write_rows
from tests.support.using import base_model


@pytest.fixture(scope="session")
def shared(cluster, tmp_path_factory):
    train = Trainer(cluster, tmp_path_factory.mktemp("inference"))
    base = base_model(train, "mistral", tie_word_embeddings=True)
    train.defaults |= {"model": base, "from_scratch": None, "max_steps": 4}
    return train, base, train()


@pytest.fixture(scope="session")
def chatting(cluster, tmp_path_factory):
    """A base model without a template that has learnt two answers by heart."""
    train = Trainer(cluster, tmp_path_factory.mktemp("chat"))
    model = model_folder(Path(train.model(vocab_size=340, num_hidden_layers=2, max_position_embeddings=64)))
    (train.folder / "chat.jinja").write_text(CHATML)
    rows = write_rows(train.folder / "qa.jsonl", [{"q": q, "a": a} for q, a in ANSWERS.items()] * 8)
    values = {"data": (rows,), "prompt_column": "q", "completion_column": "a", "seq_len": 48, "max_steps": 80}
    run = train(model=model, chat_template=train.folder / "chat.jinja", learning_rate=0.01, **values)
    (train.folder / "chat.jinja").unlink()
    return run
