import re
from pathlib import Path

import pytest

from hpcopt.cli import reference
from hpcopt.cli.main import COMMANDS, parser_of

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
    *ROOT.glob("benchmarks/*/*.md"),
]


def test_the_page_of_flags_is_current():
    remedy = "python -m hpcopt.cli.reference > docs/flags.md"
    assert (ROOT / "docs/flags.md").read_text() == reference.page(), remedy


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [(t, a) for t, a in targets if not t.exists() or (a and a not in anchors(t))] == []


def test_commands_in_the_manual_use_flags_that_exist():
    flags = {name: set(parser_of(name)._option_string_actions) for name in COMMANDS}
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    commands = re.findall(rf"hpcopt[ .]({'|'.join(COMMANDS)}) ([^\n`#|;&]*)", text)
    used = {(name, flag) for name, words in commands for flag in re.findall(r"(?<!\S)--[a-z0-9-]+", words)}
    assert len(used) > 50
    assert {(name, flag) for name, flag in used if flag not in flags[name]} == set()
