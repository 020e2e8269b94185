"""No state of the kernel cache prevents a process from starting, or changes a result."""

import os
import shutil
import subprocess
import sys
from math import log

import pytest

import lossd
from tests.servers import run_server

SCORES, LABELS = [[0.0] * 64], [1]
EXPECTED_LOSS = pytest.approx(log(64), rel=1e-14)

EVALUATE_SCRIPT = f"""
from lossd_server import LocalClient
client = LocalClient("cpu")
print(client.evaluate({SCORES}, {LABELS}).loss)
print(client.info().notes)
"""
FAIL_WRITES_SCRIPT = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))
"""


def evaluate_in_subprocess(cache_directory, setup_script="", **variables):
    """Checks the loss, and returns Numba's cache trace, the notes of `info()` and the log."""
    process = subprocess.run(
        [sys.executable, "-B", "-c", setup_script + EVALUATE_SCRIPT],
        env=os.environ | {"NUMBA_CACHE_DIR": str(cache_directory), "NUMBA_DEBUG_CACHE": "1"} | variables,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    *trace, loss, notes = process.stdout.splitlines()
    assert float(loss) == EXPECTED_LOSS
    return "\n".join(trace), notes, process.stderr


@pytest.fixture(scope="module")
def populated_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    trace, notes, stderr = evaluate_in_subprocess(directory)
    assert "data saved" in trace
    assert "disabled" not in notes
    assert not stderr
    return directory


@pytest.fixture
def cache_directory(populated_directory, tmp_path):
    return shutil.copytree(populated_directory, tmp_path / "cache")


def corrupt_files(directory, pattern, corrupt):
    """Returns the number of files."""
    paths = list(directory.rglob(pattern))
    assert paths
    for path in paths:
        path.write_bytes(corrupt(path.read_bytes()))
    return len(paths)


def zero_machine_code(content):
    """The result is still a valid pickle, so only a checksum detects the change."""
    start = content.index(b"\x7fELF" if sys.platform == "linux" else b"kernel_") + 64
    return content[:start] + bytes(512) + content[start + 512 :]


@pytest.mark.parametrize(
    ("pattern", "corrupt"),
    [
        pytest.param("*.nbi", lambda content: b"", id="empty index"),
        pytest.param("*.nbi", lambda content: content[: len(content) // 2], id="truncated index"),
        pytest.param("*.nbi", lambda content: content[::-1], id="invalid index"),
        pytest.param("*.nbc", lambda content: b"", id="empty data"),
        pytest.param("*.nbc", lambda content: content[: len(content) // 2], id="truncated data"),
        pytest.param("*.nbc", zero_machine_code, id="invalid machine code"),
    ],
)
def test_corrupt_entry_is_recompiled_and_replaced(cache_directory, pattern, corrupt):
    file_count = corrupt_files(cache_directory, pattern, corrupt)
    trace, notes, stderr = evaluate_in_subprocess(cache_directory)
    assert stderr.count("recompiling a kernel") == trace.count("data saved") == file_count
    assert "disabled" not in notes
    trace, _, stderr = evaluate_in_subprocess(cache_directory)
    assert (trace.count("data loaded"), trace.count("data saved"), stderr) == (file_count, 0, "")


def test_server_starts_with_empty_cache_files(cache_directory):
    corrupt_files(cache_directory, "*.nb?", lambda content: b"")
    with (
        run_server(env={"NUMBA_CACHE_DIR": str(cache_directory)}) as server,
        lossd.Client(server.address) as client,
    ):
        assert client.evaluate(SCORES, LABELS).loss == EXPECTED_LOSS
        assert "recompiling a kernel" in str(server.read_log())


@pytest.mark.parametrize("max_file_bytes", [0, 4096], ids=["no file fits", "only the index fits"])
def test_full_directory_is_reported_once(tmp_path, max_file_bytes):
    trace, notes, stderr = evaluate_in_subprocess(tmp_path, FAIL_WRITES_SCRIPT.format(max_file_bytes))
    assert "data saved" not in trace
    assert f"cannot write to {tmp_path}" in notes
    assert stderr.count("the kernel cache is disabled") == 1
    assert "data saved" in evaluate_in_subprocess(tmp_path)[0]


def test_corrupt_entry_in_full_directory_is_recompiled(cache_directory):
    corrupt_files(cache_directory, "*.nbi", lambda content: b"")
    _, notes, stderr = evaluate_in_subprocess(cache_directory, FAIL_WRITES_SCRIPT.format(0))
    assert "recompiling a kernel" in stderr
    assert "the kernel cache is disabled" in notes


@pytest.mark.parametrize(
    ("locators", "message"),
    [
        ("UserProvidedCacheLocator", "no cache directory is writable"),
        ("UserProvidedCacheLocator,InTreeCacheLocator", "is not writable; using"),
    ],
    ids=["no fallback", "fallback"],
)
def test_unwritable_directory_is_reported(tmp_path, locators, message):
    # Permission bits do not stop root, but nobody can create a directory inside a file.
    (tmp_path / "file").touch()
    _, notes, stderr = evaluate_in_subprocess(tmp_path / "file/cache", NUMBA_CACHE_LOCATOR_CLASSES=locators)
    assert message in notes
    assert message in stderr
