"""Follows a page of the manual as its reader would, in the working directory.

| a fenced block                                   | what is done with it                                     |
|--------------------------------------------------|----------------------------------------------------------|
| after a sentence that ends in "as `PATH`:"       | It is saved there                                        |
| `sh`                                             | Each line is run, and must succeed                       |
| `text`                                           | Each line must be in what the last `sh` block printed    |
| any other                                        | Nothing                                                  |

A command that is meant to fail says so in a comment: `# exits 3`. `RUN_ID` stands for the latest run. A question is
answered with "y". In `text`, any figure or id may differ, and `…` stands for anything.
"""

import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support.command import EVALTUNE, cli

ROOT = Path(__file__).parents[2]

_BLOCK = re.compile(r"^(?P<fence>```+)(?P<language>\w*)\n(?P<text>.*?)^(?P=fence)$", re.MULTILINE | re.DOTALL)
_ON_RAY = ("run", "eval", "compare", "calibrate", "plan", "sweep")
_FIGURE = re.compile(r"\b[0-9a-f]{12}\b|[-+−]?\d+(?:[.,]\d+)*")


class Block(NamedTuple):
    heading: str
    language: str
    text: str
    # Where the page says to save it.
    path: str | None


def blocks(page):
    """`page` starts at the repository's root."""
    text, found, heading, end = (ROOT / page).read_text(), [], "", 0
    for block in _BLOCK.finditer(text):
        prose, end = text[end : block.start()], block.end()
        heading = [heading, *re.findall(r"^#+ (.*)", prose, re.MULTILINE)][-1]
        path = re.search(r"\bas\s`([^`]+)`:\s*$", prose)
        found.append(Block(heading, block["language"], block["text"], path and path[1]))
    return found


class Reader:
    def __init__(self, page, monkeypatch, *, typed=None, skip=(), ray=True):
        """`typed` maps the page's placeholders to what this reader types for them. `skip` names programs not to run.

        Without `ray`, the commands that would start it get `--workers 0`.
        """
        self._blocks, self._monkeypatch, self._typed, self._skip = blocks(page), monkeypatch, typed or {}, skip
        self._last, self._ray = "", ray
        monkeypatch.setenv("PATH", str(Path(EVALTUNE).parent), prepend=os.pathsep)

    def follow(self, *headings):
        """Does the sections whose headings hold one of these texts, or else all. Gives what was printed."""
        chosen = [block for block in self._blocks if not headings or any(part in block.heading for part in headings)]
        assert chosen, f"no block stands under {headings}"
        printed = ""
        for block in chosen:
            if block.path:
                Path(block.path).parent.mkdir(parents=True, exist_ok=True)
                Path(block.path).write_text(self._filled(block.text))
            elif block.language == "sh":
                self._last = "".join(map(self.run, block.text.replace("\\\n", "").splitlines()))
                printed += self._last
            elif block.language == "text":
                assert_shown(block.text, self._last)
        return printed

    def run(self, line):
        line = self._filled(line)
        program, *arguments = shlex.split(line, comments=True) or [None]
        if program is None or program in self._skip:
            return ""
        if program == "cd":
            self._monkeypatch.chdir(*arguments)
            return ""
        if program == "export":
            self._monkeypatch.setenv(*arguments[0].split("=", 1))
            return ""
        if program == "evaltune" and not re.search(r"[|&;<>$*]", line.partition(" #")[0]):
            no_ray = ["--workers", "0"] * (not self._ray and arguments[0] in _ON_RAY)
            done = cli(*arguments, *no_ray, input="y\n")
        else:
            done = subprocess.run(["bash", "-eo", "pipefail", "-c", line], input="y\n", capture_output=True, text=True)
        expected = re.search(r"# exits (\d+)", line)
        assert done.returncode == int(expected[1] if expected else 0), f"{line}\n{done.stderr}{done.stdout}"
        # With `pytest -s`, this is the output to copy into the page.
        print(f"$ {line}\n{done.stderr}{done.stdout}")
        return done.stderr + done.stdout

    def _filled(self, text):
        for placeholder, value in self._typed.items():
            text = text.replace(placeholder, value)
        return text.replace("RUN_ID", latest_run().name) if "RUN_ID" in text else text


def latest_run(output="results/optimizer"):
    return max(Path(output).glob("*/run.json"), key=os.path.getmtime).parent


def assert_shown(example, printed):
    def plain(text):
        return " ".join(_FIGURE.sub("0", text).split())

    for line in example.splitlines():
        pattern = ".*".join(re.escape(plain(part)) for part in line.split("…"))
        assert re.search(pattern, plain(printed)), f"The page shows\n{line}\nbut this was printed:\n{printed}"
