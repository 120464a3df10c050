"""Writes the two corpora of the pre-training guide, from the Python that runs it: its manual and its code."""

import argparse
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics


def prose() -> str:
    # Topics repeat each other's paragraphs, which would put held-out text among the trained.
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraph.strip("\n") for paragraph in paragraphs))


def code() -> str:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
    return "".join(module.read_text(encoding="utf-8") for module in modules)


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in (("prose.txt", prose()), ("code.txt", code())):
        (folder / name).write_text(text, encoding="utf-8")
        print(f"{folder / name}: {len(text):,} characters")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    main(parser.parse_args().folder)
