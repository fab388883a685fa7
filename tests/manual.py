"""Runs the manual's `python` and `sh` blocks, in the working folder."""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from regard import cli

ROOT = Path(__file__).parent.parent
GUIDES = ROOT / "docs" / "guides"
_EXAMPLE = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples(page):
    return _EXAMPLE.findall(page.read_text("utf-8"))


def command(*arguments):
    """Runs `regard` in this process, which spares it the import of PyTorch. Gives its output, and then its notes."""
    with (
        mock.patch.object(sys, "argv", ["regard", *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as notes,
        pytest.raises(SystemExit) as ending,
    ):
        cli.main()
    assert not ending.value.code, f"{arguments}: {ending.value.code} {notes.getvalue()}"
    return out.getvalue() + notes.getvalue()


def _shell(line):
    if line.startswith("regard ") and not re.search(r"[|<>$;&*]", line):
        return command(*shlex.split(line, comments=True)[1:])
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["bash", "-o", "pipefail", "-c", line], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, line + result.stderr
    return result.stdout + result.stderr


class Reader:
    """Follows a page: a Python block or one command at a time."""

    def __init__(self, page):
        self.names, self.steps = {"__name__": "__main__"}, []
        for language, code in examples(page):
            pieces = [code] if language == "python" else code.replace("\\\n", "").splitlines()
            self.steps += [(language, piece) for piece in pieces]

    def run(self, expected=""):
        """Takes the next step, which must hold the `expected` text. Gives what it printed."""
        language, code = self.steps.pop(0)
        assert expected in code
        if language == "sh":
            return _shell(code)
        with contextlib.redirect_stdout(io.StringIO()) as out:
            exec(code, self.names)
        return out.getvalue()
