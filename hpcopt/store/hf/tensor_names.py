"""Finds a model's tensors under the names that other trainers save them by."""

import re
from collections.abc import Iterable
from pathlib import Path

from hpcopt.store.hf.safetensors_file import StoredTensor, stored_tensors

DOWNLOAD_AGAIN = "Download it again."
ADAPTER_PREFIX = "base_model.model."
VALUE_HEAD = "v_head."
"""TRL's PPO saves it beside the language model, whose output it does not change."""

# Of DistributedDataParallel, TRL's value-head model, torch.compile, FSDP and activation checkpointing.
_WRAPPERS = re.compile(r"^(module\.|pretrained_model\.)+|\b_(orig_mod|(fsdp|checkpoint)_wrapped_module)\.")
_NOT_A_MODULE = re.compile(r"\.(lora_\w+|token_adapter|modules_to_save|original_module)(\.|$)")


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def tensors_in(files: Iterable[Path]) -> dict[str, StoredTensor]:
    return {unwrapped(name): x for path in files for name, x in stored_tensors(path, DOWNLOAD_AGAIN).items()}


def saved_modules(adapter: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The tensors of an adapter that replace its base's, under the base's names."""
    whole = {name: x for name, x in adapter.items() if not _NOT_A_MODULE.search(name)}
    return {name.removeprefix(ADAPTER_PREFIX): x for name, x in whole.items()}
