"""The manual's pages, and the code blocks and tables on them.

A test takes all examples of a page at once, so a new block makes it fail until it is run too:

    program, output = examples("options.md")
"""

import contextlib
import io
import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_PATHS = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {path.name: path for path in _PATHS}
assert len(PAGES) == len(_PATHS), "two pages have one name"
FOR_CONTRIBUTORS = {"architecture.md", *(path.name for path in ROOT.glob("docs/contributing/*.md"))}
FOR_USERS = sorted(set(PAGES) - FOR_CONTRIBUTORS)

# The blocks that the suite cannot run, by their page and their beginning. test_reference.py still
# checks the make targets, files, extras and flags that they name.
NOT_RUN = {
    ("README.md", "pip install"): "installs the package. The first recipe runs `plan`",
    ("README.md", "make demo"): "is this suite, and tests/demos runs the demo",
    ("architecture.md", "user's code"): "is a diagram",
    ("building.md", "PYTHON_BIN_PATH"): "needs Bazel, which `make test-bazel` runs",
    ("building.md", "local_repository"): "needs a build of TensorFlow Serving",
    ("clusters.md", "pip install"): "builds Horovod, as `make test-horovod` does",
    ("clusters.md", "tfra_compat.install"): "needs Horovod; `make test-horovod` has this set-up",
    ("gpu.md", "make -j gpu-check"): "needs a GPU",
    ("installing.md", "pip install"): "installs the package, as `make test-installs` does",
    ("installing.md", "tfra_compat: the"): "comes from a build for another TensorFlow",
    ("installing.md", "ENV"): "needs Docker",
    ("tensorflow-versions.md", "pip install"): "installs a package",
}

_FENCED = re.compile(r"^ *(?:```|~~~)(.*)\n((?:.*\n)*?) *(?:```|~~~)$", re.MULTILINE)


class Block(NamedTuple):
    page: str
    language: str
    text: str

    @property
    def is_run(self):
        return not any(self.page == page and self.text.startswith(start) for page, start in NOT_RUN)

    def replacing(self, old, new):
        """For a port or a path that has to be the test's own."""
        assert old in self.text
        return self._replace(text=self.text.replace(old, str(new)))

    def execute(self, **names):
        """Runs Python in this process. Returns its names, and in `printed` its output."""
        assert self.language == "python"
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(self.text, self.page, "exec"), names)
        shown = re.findall(r"^ *print\(.*\)  # (.*)", self.text, re.MULTILINE)
        assert not shown or output.getvalue().splitlines() == shown
        return {**names, "printed": output.getvalue()}


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def without_blocks(text):
    return _FENCED.sub("", text)


def prose_of(page):
    return without_blocks(text_of(page))


def blocks(page):
    return [Block(page, *found) for found in _FENCED.findall(text_of(page))]


def examples(page):
    return [block for block in blocks(page) if block.is_run]


def table_under(page, heading):
    """The rows of the first table below a heading, as lists of cells."""
    section = re.split(rf"^#+ {re.escape(heading)}$", prose_of(page), flags=re.MULTILINE)[1]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()
    return [[cell.strip() for cell in line[1:-1].split("|")] for line in lines[2:]]


def code_in(text):
    return re.findall(r"`([^`]+)`", text)
