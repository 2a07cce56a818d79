"""The manual's examples run as they are written."""

import re
import runpy
import shlex
import shutil
import tomllib
from importlib.resources import files
from pathlib import Path

import pytest
import typer
import whole_site

from flows.cli import app
from flows.site.site_file import list_site_sections, parse_site

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
WALKS = [page for page in PAGES if page.name.startswith("walk-")]
COMMANDS = typer.main.get_command(app).commands


def find_code_blocks(page, language=r"\w+"):
    return re.findall(rf"^```({language})\n(.*?)^```", page.read_text(), re.S | re.M)


def parse_commands(text):
    lines = re.findall(r"^(?:    )?joulery (.*)", text.replace("\\\n", ""), re.M)
    return [shlex.split(line, comments=True) for line in lines]


def parametrize_pages(selected_pages):
    return pytest.mark.parametrize("page", selected_pages, ids=lambda page: page.name)


def run_examples(page, joulery):
    """A block that starts with a file's name in a comment is that file."""
    for language, code in find_code_blocks(page, "sh|python|toml" if page in WALKS else "python"):
        if name := re.match(r"# (\w+\.\w+)\n", code):
            Path(name[1]).write_text(code)
        elif language == "python":
            Path("example.py").write_text(code)
            runpy.run_path("example.py")
        else:
            for arguments in parse_commands(code):
                status, _, error = joulery(*arguments)
                assert status == 0, error


@parametrize_pages(WALKS)
def test_walkthrough_creates_named_files(page, joulery, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # as Python does for a script in that directory
    run_examples(page, joulery)
    named = set(re.findall(r"`(\w+/[\w/.]*)`", page.read_text()))
    assert named
    assert not {name for name in named if not Path(name).exists() and not name.startswith("live/")}


@parametrize_pages([page for page in PAGES if page not in WALKS and find_code_blocks(page, "python")])
def test_python_examples_run(page, joulery, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    whole_site.write_site(tmp_path, ddc=None)
    shutil.copy("demand.csv", "trace.csv")
    shutil.copy(files("joulery_data") / "example" / "synthetic-sweep.csv", "sweep.csv")
    run_examples(page, joulery)
    stated = re.findall(r"^print\(.*\)  # ([\[\d].*)", page.read_text(), re.M)
    assert set(stated) <= set(capsys.readouterr().out.splitlines())


@parametrize_pages([page for page in PAGES if parse_commands(page.read_text())])
def test_example_commands_have_valid_options(page):
    for name, *arguments in parse_commands(page.read_text()):
        assert COMMANDS[name].make_context(name, arguments).params


def test_reference_lists_every_command():
    assert set(re.findall(r"^\| `joulery (\w+)", (ROOT / "docs" / "commands.md").read_text(), re.M)) == set(COMMANDS)


@parametrize_pages([page for page in PAGES if find_code_blocks(page, "toml")])
def test_example_site_files_have_valid_keys(page, tmp_path):
    needed = {"services": {"demand": "demand.csv", "fat_tree_k": 4}, "batch": {"jobs": "jobs.txt"}}
    for _, code in find_code_blocks(page, "toml"):
        tables = tomllib.loads(code)
        if tables.keys() == {"power"}:
            tables["batch"] = needed["batch"]
        if tables.get("services", {}).keys() == {"switch_types"}:
            tables["services"] |= needed["services"]
        if tables.keys() <= {"power", *list_site_sections()}:  # and not a profile
            assert parse_site(tables, tmp_path / "site.toml").sections


@parametrize_pages(PAGES)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target
