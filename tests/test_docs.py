"""The manual's links lead somewhere, and what it quotes is what the product says and takes."""

import ast
import json
import re
import shlex

from backends.adapters import parse_request
from tests.support.processes import ROOT
from ui.cli.arguments import parse_arguments

PAGES = {path: path.read_text("utf-8") for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}


def prose(page):
    return re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = (link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)))
    return [((page.parent / name).resolve() if name else page, anchor) for name, _, anchor in found]


def test_links_and_anchors_resolve():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme = ROOT / "README.md"
    reached = {target for target, _ in links(readme)} & PAGES.keys()
    reached |= {target for page in reached for target, _ in links(page)}
    assert PAGES.keys() - reached - {readme} == set()


def test_example_commands_and_requests_are_accepted(tmp_path):
    text = "\n".join(PAGES.values())
    commands, requests = re.findall(r"^python app\.py ([^\[\n]*)$", text, re.M), re.findall(r"```json\n([^`]*)", text)
    assert min(len(commands), len(requests)) > 5
    for command in commands:
        parse_arguments(shlex.split(command, comments=True))
    for request in requests:
        parse_request(json.loads(request), tmp_path)


def test_troubleshooting_quotes_real_messages():
    trees = (ast.parse(path.read_bytes()) for package in ("backends", "ui") for path in (ROOT / package).rglob("*.py"))
    said = "\n".join(str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    said += "\n".join(path.read_text("utf-8") for path in (ROOT / "ui/web/static/js").rglob("*.js"))
    quoted = re.findall(r"\*\*(.+?)\*\*", PAGES[ROOT / "docs/reference/troubleshooting.md"])
    assert len(quoted) > 20
    assert [words for words in quoted if words not in said] == []
