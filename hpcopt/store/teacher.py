"""Finds --teacher, and the tokens that it shares with the student."""

import json
from dataclasses import replace

from hpcopt.config.settings import Settings
from hpcopt.data.tokenizer.files import VOCABULARY
from hpcopt.data.tokenizer.tokenizer import Tokenizer
from hpcopt.errors import InputError
from hpcopt.store.hf.source import ModelSource, find_model
from hpcopt.store.start import tokenizer_for
from hpcopt.store.token_choice import tokenizer_size
from hpcopt.store.trained_model import is_plain_model, open_model


def with_teacher(settings: Settings, student: ModelSource, weights: bool = False) -> Settings:
    """Adds the facts that a job needs. Without `weights`, a preset or a config will do."""
    if settings.objective != "distill":
        return settings
    if not (name := settings.teacher):
        raise InputError("--objective distill needs a model to learn from.", "Name it with --teacher.")
    tokenizer = tokenizer_for(student, settings)
    try:
        if weights or not is_plain_model(name):
            with open_model(name, verify=False) as model:
                name, spec = model.name, model.spec
                _check_same_tokens(tokenizer, model.tokenizer())
        else:
            spec = find_model(name).spec
    except InputError as error:
        raise InputError(f"--teacher {name} cannot be used. {error}") from None
    has_tokenizer = VOCABULARY in tokenizer.files()
    shared = min(student.spec.vocab, tokenizer_size(tokenizer) if has_tokenizer else spec.vocab)
    if shared > spec.vocab:
        raise InputError(
            f"The student has {shared:,} tokens, and --teacher {name} only {spec.vocab:,}.",
            "Fine-tune the teacher with the same added tokens first.",
        )
    return settings.restating(teacher=name).knowing(
        teacher=replace(spec, vocab=student.spec.vocab), shared_vocab=shared
    )


def _check_same_tokens(student: Tokenizer, teacher: Tokenizer) -> None:
    """A base model and its chat model may name their spare tokens otherwise."""
    own, theirs = (json.loads(each.files().get(VOCABULARY, "null")) for each in (student, teacher))
    if own and theirs and own["model"]["vocab"] != theirs["model"]["vocab"]:
        raise InputError(
            "Its tokenizer is not the student's, so their logits cannot be compared.",
            "Take a teacher with the same one, or fine-tune on what `hpcopt generate --data` answers.",
        )
