"""A model's tokenizer, with its chat template and the tokens that end its output."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from hpcopt.data.chat.template import STAND_IN, ChatTemplate
from hpcopt.data.read.cells import LARGEST_ID, check_characters
from hpcopt.data.read.examples import Chat, Ids, Location, Message
from hpcopt.data.tokenizer import files as tokenizer_files
from hpcopt.data.tokenizer.files import BYTE_END, CONFIG, DEFAULT, GENERATION, TEMPLATE, VOCABULARY
from hpcopt.errors import InputError

NO_TEMPLATE = "none"
"""The value of --chat-template that switches the model's own template off."""
PROBE = "  Two  words,\r\n\n\t12345 caf\u00e9 cafe\u0301 \u4e2d\u6587 \U0001f600 It's <b>\n"
WORD_MARK = "\u2581"
"""What starts a word in a SentencePiece vocabulary of Llama's kind."""
TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(folder: Path | None, chat_template: str | None = None) -> "Tokenizer":
    """The tokenizer in a model's folder, or with None the byte tokenizer of the tiny model."""
    files = tokenizer_files.byte_files() if folder is None else tokenizer_files.model_files(folder)
    tokenizer = Tokenizer(with_template(files, chat_template), str(folder or "The model"), chat_template)
    if chat_template not in (None, NO_TEMPLATE):
        _ = tokenizer.template.turn_end  # A template that cannot work is refused before any data is read.
    return tokenizer


def with_template(files: Mapping[str, str], chat_template: str | None) -> dict[str, str]:
    """`chat_template` is the flag's value, and replaces the model's own."""
    if not chat_template:
        return dict(files)
    templates = {} if chat_template == NO_TEMPLATE else tokenizer_files.find_templates(chat_template)
    return tokenizer_files.with_templates(files, templates)


class Tokenizer:
    def __init__(
        self, files: Mapping[str, str], origin: str = "The model", template_origin: str | None = None
    ) -> None:
        self._made_from = dict(files), origin, template_origin
        self._vocabulary = files.get(VOCABULARY)
        self._config: dict[str, Any] = json.loads(files.get(CONFIG, "{}"))
        self._generation: dict[str, Any] = json.loads(files.get(GENERATION, "{}"))
        self._origin = origin
        self._template_origin = template_origin or "the model"
        templates = files.get(TEMPLATE) or self._config.get("chat_template")
        self._templates = tokenizer_files.listed_templates(templates)
        self.chat_template = self._templates.get(DEFAULT)
        self.date = datetime.now().replace(microsecond=0)
        """What templates take for now."""
        self._probe_as_saved: list[int] = []
        self._respaced = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Other ranks get the files, and load them only if they have text to tokenise."""
        return Tokenizer, self._made_from, {"date": self.date}

    @cached_property
    def files_digest(self) -> str:
        return _digest(sorted(self._made_from[0].items()))

    def files(self) -> dict[str, str]:
        """What an export holds, so that other programs tokenise alike and stop at the end of a turn."""
        # With `_from_model_config`, transformers may take the stop tokens from config.json instead.
        generation = {name: value for name, value in self._generation.items() if name != "_from_model_config"}
        if stops := self.stop_tokens:
            generation["eos_token_id"] = list(stops) if len(stops) > 1 else stops[0]
        files = {GENERATION: json.dumps(generation, indent=2) + "\n"}
        if self._vocabulary is not None:
            files |= {VOCABULARY: self._vocabulary, CONFIG: json.dumps(self._config, indent=2) + "\n"}
        return tokenizer_files.with_templates(files, self._templates)

    @property
    def has_vocabulary(self) -> bool:
        """Without one, only rows that hold `input_ids` can be used."""
        return self._vocabulary is not None

    def encode(self, text: str) -> list[int]:
        """The ids of plain text, after the start token if the tokenizer adds one."""
        return [*self.start_tokens, *self._encode_bare(text)]

    def encode_prompt(self, text: str, chat: bool, system: str | None = None) -> list[int]:
        """The ids to generate from: the text itself, or a user's turn and the start of the answer."""
        if chat:
            return self._encode_bare(
                self.template.text([*self.opening(system), {"role": "user", "content": text}], prompt=True)
            )
        return self.encode(text)

    def opening(self, system: str | None) -> list[Message]:
        """The messages that --system puts before a chat."""
        if system is None:
            return []
        probe = [{"role": "system", "content": STAND_IN}, {"role": "user", "content": "?"}]
        if STAND_IN not in self.template.text(probe, prompt=True):
            raise InputError(
                f"--system would be ignored: {self.template.name} leaves it out.", "Put it into the prompt."
            )
        return [{"role": "system", "content": system}]

    def prompt_ids(self, chat: Chat) -> list[int]:
        """The ids from which a chat's last answer, or the one that it lacks, is generated."""
        if chat.plain and self.chat_template is None:
            return self.encode(chat.plain[0])
        answered = bool(chat.messages) and chat.messages[-1]["role"] == "assistant"
        try:
            template = self.template_for(chat)
            if chat.plain and template.is_applied(chat):
                text = self.with_template_start(chat.plain[0])
            else:
                text = template.text(chat.messages[: -1 if answered else None], chat, prompt=True)
        except InputError as error:
            raise chat.place.error(str(error)) from None
        check_characters(text, chat.place)
        return self._encode_bare(text)

    def with_template_start(self, formatted: str) -> str:
        """Scripts that apply a template often leave the start token that it writes to the tokenizer."""
        start = self._template_start
        return formatted if formatted.startswith(start) else start + formatted

    @cached_property
    def _template_start(self) -> str:
        start = self._named_tokens.get("bos_token", "")
        return start if self.template.text(self.template.opening).startswith(start) else ""

    def ending(self, text: str) -> str:
        """The stop token in which the text ends, with the space after it. Or nothing."""
        bare = text.rstrip()
        return next((stop + text[len(bare) :] for stop in self._stop_texts if bare.endswith(stop)), "")

    @cached_property
    def _stop_texts(self) -> list[str]:
        return [text for text, number in self.added_tokens.items() if number in self.stop_tokens]

    def decode(self, ids: Iterable[int]) -> str:
        """The text, with special tokens spelled out."""
        return str(self._backend.decode([int(token) for token in ids], skip_special_tokens=False))

    def encode_texts(self, texts: Sequence[str]) -> list[Ids]:
        """The ids of each text with nothing added, on all cores."""
        if self._vocabulary == tokenizer_files.byte_vocabulary():
            return [_encode_bytes(text) for text in texts]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        # `array` converts a list three times as fast as NumPy does.
        return [np.frombuffer(array("I", encoding.ids), np.int32) for encoding in encodings]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        return list(self._backend.encode_batch(texts, add_special_tokens=False))

    @cached_property
    def start_tokens(self) -> tuple[int, ...]:
        encoding = self._backend.encode("a")
        added = encoding.special_tokens_mask
        return tuple(encoding.ids[: added.index(0) if 0 in added else 0])

    @cached_property
    def end_token(self) -> int | None:
        """What closes a text."""
        named = self._named_tokens.get("eos_token")
        token = self._backend.token_to_id(named) if named and self.has_vocabulary else None
        return next(iter(self._configured_stops), None) if token is None else int(token)

    @cached_property
    def stop_tokens(self) -> tuple[int, ...]:
        stops = [self.end_token, *self._configured_stops]
        # A model's own template may be one that cannot run here, which matters only once it is used.
        with suppress(InputError):
            stops += map(self._backend.token_to_id, self.template.stop_tokens)
        return tuple(dict.fromkeys(stop for stop in stops if stop is not None))

    @cached_property
    def template(self) -> ChatTemplate:
        if self.chat_template is None:
            raise InputError(
                "Chats need a chat template, and this model has none. Name a Jinja file, or a model whose "
                "template to use, with --chat-template."
            )
        return self._compile(self.chat_template)

    def template_for(self, chat: Chat) -> ChatTemplate:
        return self._tool_template if chat.tools and "tool_use" in self._templates else self.template

    @cached_property
    def _tool_template(self) -> ChatTemplate:
        return self._compile(self._templates["tool_use"])

    def _compile(self, source: str) -> ChatTemplate:
        return ChatTemplate(
            source, self._named_tokens, self.added_tokens, self._template_origin, lambda: self.date
        )

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        added = self._backend.get_added_tokens_decoder()
        return {token.content: number for number, token in sorted(added.items()) if token.content.strip()}

    @cached_property
    def markers(self) -> dict[str, int]:
        """The added tokens that the templates can write, and the end token."""
        if not self.has_vocabulary:
            return {}
        written = " ".join(self._templates.values())
        written += " ".join(token for name, token in self._named_tokens.items() if name in written)
        with suppress(InputError):  # A template may put a marker together from the role's name.
            written += self.template.text([*self.template.opening, {"role": "assistant", "content": "."}])
        return {text: n for text, n in self.added_tokens.items() if text in written or n == self.end_token}

    def keep_date(self, date: str | None) -> None:
        """A run's data must give the same tokens on any later day."""
        self.date = datetime.fromisoformat(date) if date else self.date

    @property
    def reads_date(self) -> bool:
        return any("strftime_now" in source for source in self._templates.values())

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the ids that text gets, and not with how the files are spelled."""
        vocabulary = sorted(self._backend.get_vocab().items())
        merges = json.loads(self._vocabulary or "")["model"].get("merges", [])
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
        return _digest([vocabulary, merges, [*self.start_tokens, *self._probe_as_saved], self.end_token])

    @cached_property
    def template_fingerprint(self) -> str:
        if self.chat_template is None:
            return NO_TEMPLATE
        used = {name: token for name, token in self._named_tokens.items() if name in self.chat_template}
        return _digest([self.chat_template, sorted(used.items())])

    @property
    def _configured_stops(self) -> list[int]:
        stops = self._generation.get("eos_token_id")
        listed = stops if isinstance(stops, list) else [stops]
        return [stop for stop in listed if isinstance(stop, int) and 0 <= stop <= LARGEST_ID]

    @cached_property
    def _named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the others that templates refer to."""
        named = {name: value for name, value in self._config.items() if name.endswith("_token")}
        named |= {name: value.get("content") for name, value in named.items() if isinstance(value, dict)}
        return {name: value for name, value in named.items() if isinstance(value, str)}

    def _encode_bare(self, text: str) -> list[int]:
        check_characters(text, Location("The text"))
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        if self._vocabulary is None:
            raise InputError(
                f"{self._origin} has no {VOCABULARY}, so text cannot be tokenised. Copy that file from the "
                "model (transformers' save_pretrained writes it), or give rows that hold input_ids."
            )
        vocabulary = self._vocabulary
        # Offsets decide which tokens are targets, so those of spaces must not be trimmed away.
        for spelling in ('"trim_offsets": ', '"trim_offsets":'):
            vocabulary = vocabulary.replace(spelling + "true", spelling + "false")
        try:
            backend = tokenizers.Tokenizer.from_str(vocabulary)
        except Exception as error:  # The library raises nothing more specific.
            raise InputError(
                f"{self._origin}: {VOCABULARY} is damaged ({error}). Download it again."
            ) from None
        backend.no_truncation()
        backend.no_padding()
        try:
            self._add_listed_tokens(backend)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self._origin}: added_tokens_decoder in {CONFIG} is damaged ({error!r}).",
                "Download it again.",
            ) from None
        self._probe_as_saved = backend.encode(PROBE, add_special_tokens=False).ids
        if self._is_llamas and getattr(backend.model, "byte_fallback", False):
            self._respaced = self._mark_words_as_configured(backend)
        return backend

    @property
    def _is_llamas(self) -> bool:
        """The class for which transformers lets the config overrule the tokenizer's own file."""
        return self._config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")

    @property
    def warnings(self) -> list[str]:
        starts, disputed = bool(self.start_tokens), []
        if self._is_llamas and self._config.get("add_bos_token", starts) != starts:
            disputed.append("the start token (add_bos_token)")
        if self._respaced:
            disputed.append("spaces before words (legacy)")
        return [
            f"{CONFIG} and {VOCABULARY} disagree on {what}. The ids are those of transformers 5, and "
            "transformers 4 may give others."
            for what in disputed
        ]

    def _add_listed_tokens(self, backend: tokenizers.Tokenizer) -> None:
        listed = self._config.get("added_tokens_decoder") or {}
        for _, token in sorted(listed.items(), key=lambda item: int(item[0])):
            if backend.token_to_id(token["content"]) is None:
                options = {name: token[name] for name in TOKEN_OPTIONS if name in token}
                backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])

    def _mark_words_as_configured(self, backend: tokenizers.Tokenizer) -> bool:
        """As transformers 5 does, whatever tokenizer.json says. Returns whether that changes any ids."""
        if backend.token_to_id(WORD_MARK) is None:
            return False
        added = next((token.content for token in backend.get_added_tokens_decoder().values()), "")
        probes = ["a", " a", f"{added}a", f"{added} a  a"]
        before = [backend.encode(text).ids for text in probes]
        scheme = "always" if self._config.get("legacy") else "first"
        if self._config.get("add_prefix_space") is False:
            scheme = "never"
        backend.normalizer = None
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(WORD_MARK, scheme, split=False)
        return before != [backend.encode(text).ids for text in probes]


def _encode_bytes(text: str) -> Ids:
    """What the byte tokenizer's BPE gives, without running it. UTF-8 never uses the byte 255."""
    ids = np.frombuffer(text.encode().replace(BYTE_END.encode(), b"\xff"), np.uint8).astype(np.int32)
    ids[ids == 255] = 256
    return ids


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
