import json
from typing import NamedTuple

import pytest

from lossd_server.cli import main


class CommandResult(NamedTuple):
    failed: bool
    out: str
    err: str


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class CommandRunner:
    """Runs `lossd` in the test process, which avoids loading the kernels for each command."""

    def __init__(self, monkeypatch, capsys):
        self.monkeypatch, self.capsys = monkeypatch, capsys

    def __call__(self, line):
        self.monkeypatch.setattr("sys.argv", ["lossd", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = self.capsys.readouterr()
        code = exit_info.value.code
        return CommandResult(bool(code), out, err + (f"{code}\n" if isinstance(code, str) else ""))

    def run_json(self, line):
        result = self(f"{line} --json")
        assert not result.failed, result.err
        return json.loads(result.out, parse_constant=pytest.fail)

    def run_invalid(self, line):
        """Asserts that the command fails with one line on stderr, and returns that line."""
        result = self(line)
        assert result.failed
        assert result.out == ""
        (message,) = result.err.splitlines()
        return message


@pytest.fixture
def command(monkeypatch, capsys):
    return CommandRunner(monkeypatch, capsys)
