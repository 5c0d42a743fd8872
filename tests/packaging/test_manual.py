"""The manual page and the completion say what --help does."""

import re
import shlex
from pathlib import Path

import pytest

COMMON_OPTIONS = {"--backend LIST", "--json", "--help"}


@pytest.fixture(scope="module")
def helps(install):
    commands = re.findall(r"^  (\w+) ", install.kbit("--help").stdout, re.MULTILINE)
    assert commands
    return {command: install.kbit(command, "--help").stdout for command in commands}


def options_of(help_text):
    """Each with the name of its value."""
    return set(re.findall(r"^  (--[\w-]+(?: [A-Z]+)?) ", help_text, re.MULTILINE))


@pytest.fixture(scope="module")
def page(install):
    return install.prefix / "share/man/man1/kbit.1"


@pytest.fixture
def complete(install, tmp_path):
    """Completes the last word, in a folder that holds one model."""
    (tmp_path / "my model").mkdir()
    script = install.prefix / "share/bash-completion/completions/kbit"

    def complete(*words):
        line = shlex.join([str(install.kbit.path), *words])
        program = f"""cd "$1"; . "$2"; COMP_WORDS=({line}); COMP_CWORD={len(words)}
            _kbit "${{COMP_WORDS[0]}}" "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"
            for word in "${{COMPREPLY[@]}}"; do echo "$word"; done"""
        return install.run("bash", "-c", program, "bash", tmp_path, script).splitlines()

    return complete


def test_the_page_has_every_command_and_option(page, helps):
    text = page.read_text().replace("\\-", "-").replace('" ', "").replace('"', "")
    parts = re.findall(r"^\.S[SH] (kbit .*|OPTIONS)\n((?:(?!\.S[SH]).*\n)*)", text, re.MULTILINE)
    documented = {title: set(re.findall(r"\.TP\n\.BI? (.*)", body)) for title, body in parts}
    wanted = {
        re.match(r"Usage: (.*) \[OPTION", text)[1]: options_of(text) - COMMON_OPTIONS
        for text in helps.values()
    }
    assert documented == wanted | {"OPTIONS": COMMON_OPTIONS}


def test_the_page_has_every_variable(page):
    settings = (Path(__file__).parents[2] / "core/runtime/settings.c").read_text()
    read = set(re.findall(r'"((?:KBIT|BNB)_[A-Z_]+)"', settings))
    assert set(re.findall(r"^\.B ((?:KBIT|BNB)_\w+)$", page.read_text(), re.MULTILINE)) == read


def test_the_page_formats_cleanly(install, page, need):
    need("groff")
    assert install.run("sh", "-c", 'groff -man -Tutf8 -ww -z "$0" 2>&1', page) == ""


def test_commands_and_options_complete(complete, helps):
    assert complete("") == complete("help", "") == list(helps)
    for command, text in helps.items():
        assert set(complete(command, "--")) == {option.split()[0] for option in options_of(text)}
    assert complete("nonsense", "--") == []


@pytest.mark.parametrize(
    ("command", "option"), [("quantize", "--type"), ("dequantize", "--dtype"), ("bench", "--dtype")]
)
def test_choices_complete(install, complete, command, option):
    refusal = install.kbit(command, option, "?", status=2).stderr
    choices = set(re.search(r"use one of (.*)", refusal)[1].split(", "))
    assert set(complete(command, option, "")) == set(complete(command, option, "=")) == choices
    assert set(complete(command, option, "=", "f")) == {name for name in choices if name[0] == "f"}


def test_files_complete_only_where_a_path_goes(complete):
    assert complete("quantize", "") == complete("quantize", "--force", "m") == ["my model"]
    assert complete("inspect", "--against", "") == ["my model"]
    assert complete("check", "--seed", "") == complete("doctor", "m") == []
