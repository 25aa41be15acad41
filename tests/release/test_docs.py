import re

import pytest
import typer
from markdown_it import MarkdownIt

from berryscope.apps.cli import build_app
from tests.support.checkout import CHECKOUT

PAGES = [
    CHECKOUT / "README.md",
    CHECKOUT / "CONTRIBUTING.md",
    *sorted(CHECKOUT.glob("docs/**/*.md")),
    *CHECKOUT.glob("edge/**/MODEL_CARD.md"),
]
REFERENCE = CHECKOUT / "docs/reference/commands.md"
ROOT = typer.main.get_command(build_app())
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(CHECKOUT)))


def iter_tokens(page):
    for token in MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8")):
        yield from [token, *(token.children or [])]


def iter_command_lines(page):
    """Yield the arguments of each `berryscope` command in `page`, up to a comment or shell operator."""
    for token in iter_tokens(page):
        if token.type == "code_inline" or (token.type == "fence" and token.info in ("sh", "bash", "console")):
            text = token.content.replace("\\\n", " ")
            yield from re.findall(r"(?:^|\$ |sudo |&& |bin/|-m )berryscope ([^\n|&;#>$]*)", text, re.MULTILINE)


def get_subcommands(command):
    names = command.list_commands(None) if hasattr(command, "list_commands") else []
    return {name: command.get_command(None, name) for name in names}


def iter_command_names(command=ROOT, prefix=""):
    for name, subcommand in get_subcommands(command).items():
        if subcommand.hidden:
            continue
        yield from (
            iter_command_names(subcommand, f"{prefix}{name} ") if get_subcommands(subcommand) else [prefix + name]
        )


def find_unknown_arguments(line):
    command, arguments = ROOT, line.partition("--ros-args")[0].split()  # ROS parses the rest
    while arguments and re.fullmatch(r"[a-z][\w-]*", arguments[0]) and (choices := get_subcommands(command)):
        if arguments[0] not in choices:
            return [arguments[0]]
        command = choices[arguments.pop(0)]
    options = {"--help", *(name for option in command.params for name in (*option.opts, *option.secondary_opts))}
    return [name for name in re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(arguments)) if name not in options]


def collect_anchors(page):
    tokens = list(iter_tokens(page))
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_unknown_command_or_option_is_detected():
    assert find_unknown_arguments("model install a-bundle [--precision P] --fast") == ["--fast"]
    assert find_unknown_arguments("log import") == ["import"]


@for_each_page
def test_documented_commands_and_options_exist(page):
    assert {line: unknown for line in iter_command_lines(page) if (unknown := find_unknown_arguments(line))} == {}


def test_reference_has_valid_row_for_every_command():
    rows = re.findall(r"^\| `berryscope ([a-z\d -]*[a-z\d]).*\|(.*)\|$", REFERENCE.read_text(), re.MULTILINE)
    assert sorted(command for command, _ in rows) == sorted(iter_command_names())
    assert [argument for command, options in rows for argument in find_unknown_arguments(f"{command} {options}")] == []


@for_each_page
def test_relative_links_resolve(page):
    broken = []
    for token in iter_tokens(page):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in collect_anchors(target)):
                broken.append(link)
    assert broken == []
