"""Data sets on the Hugging Face hub, as files in its cache."""

import glob
import re
from functools import cache
from pathlib import Path

from hpcopt.errors import InputError

_ADDRESS = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?(?:/(.*))?")


def is_on_hub(entry: str) -> bool:
    return entry.startswith("hf://")


@cache
def cached_copy(entry: str) -> str:
    """Fetches what the cache lacks of it, and returns its path or glob there."""
    from huggingface_hub import snapshot_download

    if not (address := _ADDRESS.fullmatch(entry.rstrip("/"))) or ".." in Path(address[3] or "").parts:
        raise InputError(f"{entry} names no data set.", "Write hf://datasets/OWNER/NAME[@REVISION][/PATH].")
    name, revision, within = address.groups()
    wanted = [within.replace("**/", "*"), f"{within}/*"] if within else None
    try:
        copy = snapshot_download(name, repo_type="dataset", revision=revision, allow_patterns=wanted)
    except Exception as error:  # The hub's client raises those of its HTTP library too.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise InputError(
            f"{entry} could not be fetched from the hub ({cause}).",
            "Check the name; for a gated data set run `hf auth login`; for offline nodes first run "
            f"`hf download {name} --repo-type dataset`, and set HF_HUB_OFFLINE=1.",
        ) from None
    folder = Path(str(copy))
    if (path := folder / (within or "")).exists():
        return str(path)
    if not (within and any(folder.glob(within))):
        raise InputError(
            f"The data set {name} has no file that matches {within or '*'}.", "See its files on the hub."
        )
    return f"{glob.escape(str(folder))}/{within}"
