"""Finds the examples and the links in the README and in docs/."""

import re
import shlex

import support

PAGES = [support.ROOT / "README.md", *sorted((support.ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks(page):
    """Each fenced block's language and text."""
    return BLOCK.findall(page.read_text())


def prose(page):
    return BLOCK.sub("", page.read_text())


def commands(language, text):
    """The command lines of a block, without their comments."""
    lines = text.replace("\\\n", " ").splitlines()
    if language == "console":
        lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    elif language not in ("sh", "bat", "powershell"):
        lines = [line for line in lines if not language and line.startswith("stackloom ")]
    return [command for line in lines if (command := re.sub(r"(^|\s+)#.*", "", line))]


def calls(page, subcommands):
    """The words of each call of stackloom that a page shows, in a block or in its text."""
    lines = [line for block in blocks(page) for line in commands(*block)]
    for span in re.findall(r"`([^`]+)`", prose(page)):
        first, *rest = span.split()
        is_short_for_call = first in subcommands and rest and rest[0].startswith("--")
        lines.append(f"stackloom {span}" if is_short_for_call else span)
    for line in lines:
        for call in re.findall(r"(?:^|\| )stackloom (.*?)(?= \| | > |$)", " ".join(line.split())):
            yield shlex.split(re.sub(r'"\$\(.*\)"', "1", call))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each link within the project: its file, and its anchor or nothing."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        file, _, anchor = target.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor
