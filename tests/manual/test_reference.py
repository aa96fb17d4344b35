"""What the manual names exists, and what is public is in the manual."""

import argparse
import ast
import dataclasses
import functools
import inspect
import re
import subprocess
from pathlib import Path

import pytest
from manual.pages import (
    FOR_CONTRIBUTORS,
    FOR_USERS,
    NOT_RUN,
    PAGES,
    ROOT,
    blocks,
    code_in,
    examples,
    prose_of,
    table_under,
    text_of,
    without_blocks,
)

import tfra_compat
from tfra_compat import cli, dynamic_embedding, knowledge_bank, records, storage_location
from tfra_compat.table_view import TableView

every_page = pytest.mark.parametrize("page", PAGES)
_SOURCE_FOLDERS = ".ci benchmarks docs estimator_demos gpu kernels patches tests tfra_compat"


def code_of(page):
    """The inline code, and the lines of the blocks that no test runs."""
    not_run = [block.text for block in blocks(page) if not block.is_run]
    return [*code_in(prose_of(page).replace("\n", " ")), *"".join(not_run).splitlines()]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_in(path):
    prose = without_blocks(path.read_text(encoding="utf-8"))
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)


@functools.cache
def repository_paths():
    below = (path for name in _SOURCE_FOLDERS.split() for path in (ROOT / name).rglob("*"))
    return ["/" + path.relative_to(ROOT).as_posix() for path in (*ROOT.iterdir(), *below)]


@functools.cache
def all_source():
    paths = [path for path in repository_paths() if path.endswith((".py", ".h", ".cc", ".mk"))]
    return "".join((ROOT / path[1:]).read_text(encoding="utf-8") for path in paths)


@functools.cache
def make_targets():
    makefiles = [ROOT / path[1:] for path in repository_paths() if path.endswith(".mk")]
    text = "\n".join(path.read_text() for path in [ROOT / "Makefile", *makefiles])
    return {name for rule in re.findall(r"^(\w[\w -]*):(?!=)", text, re.M) for name in rule.split()}


def flags_of(command):
    parser = argparse.ArgumentParser(add_help=False)
    cli._COMMANDS[command].add_arguments(parser)
    return {flag for action in parser._actions for flag in action.option_strings}


def defaults_under(page, heading):
    return {
        name: ast.literal_eval(row[1].strip("`")) if row[1] else inspect.Parameter.empty
        for row in table_under(page, heading)
        for name in code_in(row[0])
    }


def defaults_of(function):
    return {name: each.default for name, each in inspect.signature(function).parameters.items()}


def names_under(page, heading):
    return {
        name.partition("(")[0] for row in table_under(page, heading) for name in code_in(row[0])
    }


@every_page
def test_a_test_runs_its_examples(page):
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert bool(examples(page)) == (f'= examples("{page}")' in tests)


@pytest.mark.parametrize(("page", "start"), NOT_RUN)
def test_a_block_that_is_not_run_is_well_formed(page, start):
    (block,) = (each for each in blocks(page) if each.text.startswith(start))
    assert block.language
    if block.language in ("python", "starlark"):
        ast.parse(block.text)
    elif block.language == "sh":
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    source = PAGES.get(page, ROOT / page)
    for target, anchor in links_in(source):
        path = source.parent / (target or page)
        assert path.exists(), target
        assert not anchor or anchor in anchors_of(path.name), f"{target}#{anchor}"


@pytest.mark.parametrize(
    ("index", "pages"), [("README.md", FOR_USERS), ("architecture.md", FOR_CONTRIBUTORS)]
)
def test_every_page_is_listed(index, pages):
    assert set(pages) - {Path(target).name for target, _ in links_in(PAGES[index])} == {index}


@pytest.mark.parametrize("page", FOR_USERS)
def test_a_page_for_users_has_none_of_the_codes_own_words(page):
    words = r"lower(?:ed|ing)(?! the case)|pool|sketch|twins?|drafts?|(?:keyed|stock) form|sweeps?"
    if page not in ("dynamic-embedding.md", "checkpoints.md"):  # These speak of TFRA's shards.
        words += "|shards?"
    text = re.sub("`[^`]*`", "", prose_of(page)).replace("\n", " ")
    assert not re.findall(rf"\b(?:{words})\b", text)


def test_the_source_points_to_pages_that_exist():
    for path in set(re.findall(r"docs/[\w/-]+\.md", all_source())):
        assert (ROOT / path).exists(), path


@every_page
def test_bazel_targets_and_our_environment_variables_exist(page):
    for target in re.findall(r"//:([\w.]+)(?![\w./])", text_of(page)):
        assert f'name = "{target}"' in (ROOT / "BUILD.bazel").read_text(), target
    for variable in re.findall(r"\bTFRA_COMPAT_\w+", text_of(page)):
        assert f'"{variable}"' in all_source(), variable


@every_page
def test_make_targets_benchmarks_and_extras_exist(page):
    for code in code_of(page):
        if target := re.match(r"make (?:-\S+ )*([\w-]+)", code):
            assert target[1] in make_targets(), code
        if module := re.match(r"python -m benchmarks\.(\w+)", code):
            source = (ROOT / f"benchmarks/{module[1]}.py").read_text()
            assert all(f'"{flag}"' in source for flag in re.findall(r"--[\w-]+", code)), code
        if command := re.match(r"tfra-compat (\w+)((?: --[\w-]+)*)", code):
            assert set(command[2].split()) <= flags_of(command[1]), code
        for extra in re.findall(r"(?:\.|tfra-compat)\[(\w+)\]", code):
            assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text(), code


@every_page
def test_source_files_exist(page):
    of_the_user = ("train.py", "serve.py", "index.py")
    in_our_folders = "(?:" + "|".join(_SOURCE_FOLDERS.split()) + r")/[\w/.-]*"
    for code in code_of(page):
        if re.fullmatch(rf"[\w/]+\.(py|h|cc|cu|bzl)|{in_our_folders}", code):
            ending = "/" + code.rstrip("/")
            assert code in of_the_user or any(p.endswith(ending) for p in repository_paths()), code


@pytest.mark.parametrize(
    ("page", "heading", "function"),
    [
        ("options.md", "For the whole run", tfra_compat.install),
        ("options.md", "For one table", tfra_compat.TableOptions),
        ("knowledge-bank.md", "Config", knowledge_bank.Config),
    ],
)
def test_every_option_is_listed_with_its_default(page, heading, function):
    assert defaults_under(page, heading) == defaults_of(function)


def test_the_flags_of_run_are_listed():
    options = [code_in(row[2]) for row in table_under("options.md", "For the whole run")]
    own = [code_in(row[0]) for row in table_under("command-line.md", "`run`")]
    assert {flag.split()[0] for flags in options + own for flag in flags} == flags_of("run")


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_every_command_and_flag_is_mentioned(command):
    words = set(re.findall(r"[\w-]+", "".join(map(text_of, PAGES))))
    assert f"`{command}`" in text_of("command-line.md")
    assert flags_of(command) <= words


def test_the_tables_of_names_are_complete():
    assert names_under("redis.md", "The URL") == set(storage_location._SETTINGS)
    assert names_under("redis.md", "Who may change a table") == set(storage_location.MODES)
    assert names_under("policies.md", "Monitoring") == set(records.FIGURES)
    fields = {field.name for field in dataclasses.fields(records.TableRecord)}
    assert names_under("options.md", "From Python") == fields
    methods = {name for name in vars(TableView) if not name.startswith("_")}
    assert names_under("options.md", "A table's rows") == methods


@pytest.mark.parametrize(
    ("page", "module"),
    [
        ("options.md", tfra_compat),
        ("knowledge-bank.md", knowledge_bank),
        ("dynamic-embedding.md", dynamic_embedding),
        ("dynamic-embedding.md", dynamic_embedding.keras.layers),
    ],
)
def test_every_public_name_is_mentioned(page, module):
    assert set(module.__all__) <= set(re.findall(r"\w+", " ".join(code_of(page))))


def test_the_calls_of_the_knowledge_bank_have_their_signatures():
    for row in table_under("knowledge-bank.md", "Calls"):
        name, _, shown = code_in(row[0])[0].removesuffix(")").partition("(")
        shown = re.sub(r"\bS\b", 'service_address="", timeout_ms=-1', shown).replace('"', "'")
        real = defaults_of(getattr(knowledge_bank, name)).items()
        listed = [
            key if value is inspect.Parameter.empty else f"{key}={value!r}" for key, value in real
        ]
        assert shown in ("", ", ".join(listed)), name
