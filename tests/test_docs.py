"""The manual is true: its code runs, its commands parse, and its links lead somewhere."""

import argparse
import contextlib
import functools
import importlib
import itertools
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from unittest import mock
from urllib.parse import unquote

import pytest

import hpcshard as hs
from hpcshard.cli.main import COMMANDS
from support import gpu, launcher, snippets
from support.launcher import ROOT
from support.pages import PAGES, rows_in
from support.pool import Ranks

SCRIPT = re.compile(r"(examples|benchmarks)/\w+\.py")
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")


def each_page(language=None):
    names = [name for name, page in PAGES.items() if not language or page.blocks_in(language)]
    return pytest.mark.parametrize("page", [PAGES[name] for name in names], ids=names)


@pytest.fixture(scope="module")
def ranks():
    """A job of its own, since the pages import torch."""
    job = Ranks(torch=True)
    yield job
    job.finish()


@pytest.fixture
def gpu_ranks():
    job = Ranks(gpu.environment(), "cuda")
    yield job
    job.finish()


@each_page("python")
def test_python_blocks_run(ranks, page, tmp_path, request):
    if page.path.name == "gpu.md":
        ranks = request.getfixturevalue("gpu_ranks")
    for steps in ranks(2, snippets.run_page, page.path, page.blocks_in("python"), tmp_path):
        for block, count in steps.items():
            takes_steps = re.search(r"^[^#\n]*\b(opt|pipe)\.step\(", block.code, re.MULTILINE)
            assert count or not takes_steps, f"the block at line {block.line} took no step"


@each_page()
def test_no_block_escapes_the_checks(page):
    assert {block.language for block in page.blocks} <= {"python", "sh", "json", "text"}
    for block in page.blocks_in("json"):
        json.loads(block.code)
    for block in page.blocks_in("text"):
        assert not re.search(r"\b(hs|opt)\.\w+\(", block.code), f"line {block.line} is Python"


@functools.cache
def parser_of(command):
    assert command in COMMANDS, f"there is no `hpcshard {command}`"
    module = importlib.import_module(f"hpcshard.cli.{command}")
    parser = argparse.ArgumentParser(f"hpcshard {command}", description=module.__doc__)
    module.configure(parser)
    parser.allow_abbrev = False
    return parser


def flags_of(command):
    return {flag for action in parser_of(command)._actions for flag in action.option_strings}


def calls_in(script):
    """Each program that a shell script names, with the words after it, wrapped ones included."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for is_operator, group in itertools.groupby(lexer, lambda word: set(word) <= set(";&|<>")):
            words = [] if is_operator else list(group)
            for at, word in enumerate(words):
                yield word, words[at + 1 :]
                if word.endswith(".py"):  # All that follows is the script's.
                    break


def check_call(program, words):
    if program == "hpcshard" and words and words[0] not in ("--help", "--version"):
        parser_of(words[0]).parse_args(words[1:])
    elif program.endswith(".sbatch"):  # Every template hands its arguments on.
        assert (ROOT / "slurm" / program.removeprefix("slurm/")).is_file()
        assert parser_of("launch").parse_args(words).command
    elif program == "make":
        targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
        assert {word for word in words if "=" not in word} <= set(targets)


@each_page("sh")
def test_shell_blocks_are_sound(page):
    for block in page.blocks_in("sh"):
        for call in calls_in(block.code):
            check_call(*call)
        checker = ["shellcheck", "--shell=bash", "--severity=warning", "--exclude=SC2164", "-"]
        options = {"env": launcher.environment(), "capture_output": True, "text": True}
        done = subprocess.run(checker, input=block.code, **options)
        assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_has_an_example_that_parses(command):
    parser = parser_of(command)
    text = f"{parser.description}\n{parser.epilog or ''}"
    examples = re.split(r"examples?:", text, maxsplit=1, flags=re.IGNORECASE)[1]
    calls = list(calls_in(examples.partition("\n\n")[0]))
    assert any((program, *words[:1]) == ("hpcshard", command) for program, words in calls)
    for call in calls:
        check_call(*call)


def parse_only(script, words):
    """Run a script up to the point where its own parser has accepted the arguments."""

    class Parsed(BaseException):
        pass

    def parse_and_stop(parser, arguments=None, real=argparse.ArgumentParser.parse_args):
        parser.allow_abbrev = False
        real(parser, arguments)
        raise Parsed

    assert "parse_args(" in script.read_text(), f"{script} takes no arguments"
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        mock.patch.multiple(sys, argv=[str(script), *words], path=[str(script.parent), *sys.path]),
        mock.patch.dict(os.environ),
        contextlib.suppress(Parsed),
    ):
        runpy.run_path(str(script), run_name="__main__")


def test_the_scripts_take_the_arguments_shown(ranks):
    def parse_all():
        if hs.Mesh().rank == 0:
            for program, words in calls:
                assert (ROOT / program).is_file(), program
                if words:
                    parse_only(ROOT / program, words)

    lines = [block.code for page in PAGES.values() for block in page.blocks_in("sh")]
    lines += [span for page in PAGES.values() for span in page.spans if "python " in span]
    calls = [call for line in lines for call in calls_in(line) if SCRIPT.fullmatch(call[0])]
    assert calls
    ranks(2, parse_all)


@each_page()
def test_what_the_text_names_exists(page):
    for span in page.spans:
        if command := re.match(r"hpcshard ([a-z]+)", span):
            assert set(FLAG.findall(span.partition(" -- ")[0])) <= flags_of(command[1]), span
        elif span.startswith("make "):
            check_call("make", shlex.split(span)[1:])
        elif path := re.match(
            r"(examples|benchmarks|slurm|tests|docs|hpcshard|\.ci)/[\w./-]*", span
        ):
            assert (ROOT / path[0]).exists(), span
        elif name := re.match(r"hs\.(\w+)", span):
            assert name[1] in [*hs.__all__, "torch", "__version__"], span


def test_the_manual_has_every_flag_and_invents_none():
    texts = [page.path.read_text(encoding="utf-8") for page in PAGES.values()]
    for command in COMMANDS:
        about = " ".join(text for text in texts if f"hpcshard {command}" in text)
        missing = set(filter(FLAG.match, flags_of(command))) - {"--help", *FLAG.findall(about)}
        assert not missing, f"no page on `hpcshard {command}` names {sorted(missing)}"

    scripts = [*ROOT.glob("examples/*.py"), *ROOT.glob("benchmarks/*.py")]
    real = {flag for script in scripts for flag in FLAG.findall(script.read_text())}
    real = real.union(*map(flags_of, COMMANDS))
    for page in PAGES.values():
        firsts = (span for row in rows_in(page.tree) for span in row[0])
        assert {flag[0] for flag in map(FLAG.match, firsts) if flag} <= real, page.name


@each_page()
def test_links_lead_somewhere(page):
    for link in page.links:
        if not link.startswith("https://"):
            path, _, anchor = unquote(link).partition("#")
            target = (page.path.parent / path).resolve() if path else page.path
            assert target.exists(), link
            assert not anchor or anchor in PAGES[target.name].anchors, link


def test_the_readme_leads_to_every_page():
    linked = {link.partition("#")[0] for link in PAGES["README.md"].links}
    assert {f"docs/{name}" for name in PAGES if name != "README.md"} <= linked


def test_the_architecture_page_has_every_package():
    packages = {path.parent.name for path in ROOT.glob("hpcshard/*/__init__.py")}
    rows = rows_in(PAGES["architecture.md"].tree)
    assert packages <= {span for row in rows for span in row[0]}
