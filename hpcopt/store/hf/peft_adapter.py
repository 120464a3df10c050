"""PEFT's folder for a LoRA adapter: what hpcopt writes into it, and how it reads one."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hpcopt.config.groups.model import FUSED_TARGETS, LORA_TARGETS, RARE_TARGETS
from hpcopt.config.settings import Settings
from hpcopt.data.json_file import read_json_file
from hpcopt.data.tokenizer.files import GENERATION, VOCABULARY, model_files
from hpcopt.engine.state import Source
from hpcopt.errors import InputError
from hpcopt.families.multimodal import by_text_name, is_vision
from hpcopt.layout.buffers import PRECISIONS
from hpcopt.layout.sharding import tensor_table
from hpcopt.layout.spans import Span
from hpcopt.layout.spec import ModelSpec
from hpcopt.layout.tensors import Tuning
from hpcopt.store.hf import sentencepiece
from hpcopt.store.hf.peft_rows import ROW_TENSORS, TOKEN_INDICES, Rows, read_rows
from hpcopt.store.hf.safetensors_file import DTYPES, opened
from hpcopt.store.hf.source import ModelSource, find_model
from hpcopt.store.hf.tensor_names import ADAPTER_PREFIX, DOWNLOAD_AGAIN, tensors_in
from hpcopt.store.hf.weights import SafetensorsWeights, as_stored
from hpcopt.system.paths import user_path

ADAPTER_CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
OWN_BASE = "base"
"""The subfolder for a base that was made from a seed, and so exists nowhere else."""
VISION_LEFT_OUT = "the adapter's changes to the vision part are left out"

_NOTES = "hpcopt"
_PLAIN_WHEN_UNSET = (
    "use_dora use_qalora lora_bias fan_in_fan_out rank_pattern alpha_pattern "
    "layer_replication target_parameters alora_invocation_tokens"
)
# Other initialisations, such as PiSSA, change the base weights as well.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Notes:
    """What PEFT's config has no key for. It is kept in the header of the weights."""

    method: str = "lora"
    precision: str | None = None
    base_fingerprint: str | None = None

    def metadata(self) -> dict[str, str]:
        return {_NOTES: json.dumps(asdict(self))}


def is_adapter(name: str) -> bool:
    return (user_path(name) / ADAPTER_CONFIG).is_file()


def _target_modules(settings: Settings, spec: ModelSpec, multimodal: bool) -> list[str] | str:
    """A vision tower has projections of the same names, which a pattern leaves out."""
    fused = {part: name for name, parts in FUSED_TARGETS.items() if name in spec.modules for part in parts}
    names = list(dict.fromkeys(fused.get(name, name) for name in settings.adapted if name in spec.targets))
    return rf"(.*\.)?(language_)?model\.(layers\..*\.)?({'|'.join(names)})" if multimodal else names


def adapter_config(
    settings: Settings,
    spec: ModelSpec,
    base: str,
    revision: str | None,
    multimodal: bool,
    saved_modules: Sequence[str],
) -> dict[str, Any]:
    alpha, tokens = float(settings.lora_alpha), list(settings.token_rows)
    rows = tokens if spec.tied else {"embed_tokens": tokens, "lm_head": tokens}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        **({"revision": revision} if revision else {}),
        "r": settings.lora_rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": settings.lora_dropout,
        "target_modules": _target_modules(settings, spec, multimodal),
        **({TOKEN_INDICES: rows} if tokens else {}),
        **({"modules_to_save": saved_modules} if saved_modules else {}),
        "bias": "none",
        "inference_mode": True,
    }


@dataclass(frozen=True)
class SavedAdapter:
    """An adapter's weights, checked against its base."""

    matrices: Source
    rows: Rows

    @property
    def tokens(self) -> set[int]:
        return {token for rows in self.rows.values() for token in rows}


class PeftAdapter:
    """Anybody's adapter, if it is plain LoRA of one rank on the same projections of every layer."""

    def __init__(self, folder: Path, base_flag: str = "--base") -> None:
        """`base_flag` is how the command names another base."""
        self._folder, self._config = folder, read_json_file(folder / ADAPTER_CONFIG)
        self._base_flag = base_flag
        named = self._config.get("base_model_name_or_path")
        self._named_base = named if isinstance(named, str) else ""
        if not (folder / WEIGHTS).is_file():
            raise InputError(f"{folder} has no {WEIGHTS}. Copy it there, or save the adapter again.")
        self._check_plain()
        with opened(folder / WEIGHTS, "Use another copy.") as file:
            names, self.notes = dict.fromkeys(file.keys()), _read_notes(file.metadata() or {})
        matches = (re.search(r"(\w+)\.lora_(embedding_)?A\b", name) for name in by_text_name(names))
        self.settings = self._settings({match[1] for match in matches if match})

    def _refuse(self, problem: str) -> InputError:
        return InputError(
            f"Cannot use {self._folder}: {problem}. hpcopt reads plain LoRA adapters; merge this one with "
            "PEFT's merge_and_unload, and name the merged model."
        )

    def _check_plain(self) -> None:
        config = self._config
        if config.get("peft_type") != "LORA":
            raise self._refuse(f"its peft_type is {config.get('peft_type')!r}")
        for key in _PLAIN_WHEN_UNSET.split():
            if config.get(key):
                raise self._refuse(f"it sets {key}")
        for key, plain in (("bias", ("none",)), ("init_lora_weights", _INITS_THAT_KEEP_THE_BASE)):
            if config.get(key, plain[0]) not in plain:
                raise self._refuse(f"its {key} is {config[key]!r}")

    def _settings(self, targets: set[str]) -> Settings:
        rank, alpha = self._config.get("r"), self._config.get("lora_alpha")
        if not (type(rank) is int and rank > 0 and isinstance(alpha, int | float) and 0 < alpha < math.inf):
            raise self._refuse(f"its r is {rank!r} and its lora_alpha {alpha!r}, and both must be above 0")
        dropout = self._config.get("lora_dropout") or 0
        if not isinstance(dropout, int | float) or not 0 <= dropout < 1:
            raise self._refuse(f"its lora_dropout is {dropout!r}")
        if (others := sorted(targets - {*LORA_TARGETS, *RARE_TARGETS, *FUSED_TARGETS})) or not targets:
            raise self._refuse(f"it adapts {', '.join(others) or 'no projection'}")
        return Settings.of(
            method=self.notes.method,
            lora_rank=rank,
            lora_alpha=alpha * math.sqrt(rank) if self._config.get("use_rslora") else float(alpha),
            lora_dropout=float(dropout),
            lora_targets=",".join(sorted(targets)),
            **({"precision": self.notes.precision} if self.notes.precision else {}),
        )

    @property
    def base(self) -> str:
        if (self._folder / OWN_BASE / "config.json").is_file():
            return str(self._folder / OWN_BASE)
        if not (name := self._named_base):
            raise InputError(
                f"{self._folder / ADAPTER_CONFIG} names no base model.", f"Name it with {self._base_flag}."
            )
        if self.notes.base_fingerprint and not self.base_revision and not user_path(name).exists():
            # A path as it was typed, in a working folder that is likely to be above the adapter.
            for folder in self._folder.parents:
                if (folder / name / "config.json").is_file():
                    return str(folder / name)
        return name

    def typed_name(self, base: str) -> str | None:
        """What its config calls `base`, if that is the base that it names."""
        if self._named_base and not (self._folder / OWN_BASE).exists() and base == self.base:
            return self._named_base
        return None

    @property
    def base_revision(self) -> str | None:
        """Only a commit counts: some trainers put their own name in this key."""
        revision = str(self._config.get("revision"))
        return revision if re.fullmatch("[0-9a-f]{40}", revision) else None

    def commit_of(self, name: str) -> str | None:
        """The commit that it was trained on, if `name` is the base that it names."""
        return self.base_revision if name == self._named_base else None

    def tokenizer_files(self, base: ModelSource) -> dict[str, str]:
        """Its own where it has them, and else its base's."""
        own = self._folder
        folder = own if (own / VOCABULARY).exists() else base.folder or own
        files = model_files(folder) | sentencepiece.read_files(folder)
        if base.folder and not (own / GENERATION).exists():
            files[GENERATION] = model_files(base.folder)[GENERATION]
        return files

    def left_out(self) -> list[str]:
        """Training on text alone leaves the vision part's B matrices at zero, and then nothing is lost."""
        for name, stored in tensors_in([self._folder / WEIGHTS]).items():
            readable = is_vision(name) and ".lora_A" not in name and stored.dtype in DTYPES and stored.shape
            if readable and stored.rows(Span(0, stored.shape[0]), DOWNLOAD_AGAIN).any():
                return [VISION_LEFT_OUT]
        return []

    def with_saved_modules(self, base: ModelSource) -> ModelSource:
        """The base, with the adapter's `modules_to_save` in place of its own."""
        if not self._config.get("modules_to_save"):
            return as_stored(base)
        find_model(base.name, weights=True, revision=base.revision)  # A plan has not fetched them.
        return as_stored(base.noting(saved_modules=str(self._folder / WEIGHTS)))

    def weights(self, base: ModelSource) -> SavedAdapter:
        table, path = tensor_table(base.spec, Tuning.of(self.settings)), self._folder / WEIGHTS
        expected = {
            ADAPTER_PREFIX + name: tensor for name, tensor in table.tensors.items() if tensor.is_adapter
        }
        stored = by_text_name(tensors_in([path]))
        if base.notes.saved_modules:
            stored = {name: tensor for name, tensor in stored.items() if ".lora_" in name}
        try:
            matrices = SafetensorsWeights(stored, expected, str(self._folder), ADAPTER_PREFIX, ROW_TENSORS)
        except InputError as error:
            raise InputError(
                f"{self._folder} does not fit its base model: {error.cause}",
                f"It must adapt every layer alike; name the model that it was trained on with {self._base_flag}.",
            ) from None
        return SavedAdapter(matrices, read_rows(path, self._config.get(TOKEN_INDICES), base, self._refuse))


def _read_notes(metadata: Mapping[str, str]) -> Notes:
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        stored = json.loads(metadata[_NOTES])
        if stored["method"] in ("lora", "qlora") and stored["precision"] in (None, *PRECISIONS):
            return Notes(stored["method"], stored["precision"], stored["base_fingerprint"])
    return Notes()
