"""The two pyproject.toml files, the generated stubs and the Makefile agree on versions."""

import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.optional import require_program

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CLIENT_PROJECT = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]
GPU_IMAGE_VERSIONS = {
    "cupy-cuda13x": "14.2.0",
    "jax": "0.11.2",
    "numpy": "2.5.2",
    "protobuf": "7.36.0",
    "torch": "2.11.0",
    "triton": "3.6.0",
}


def find_requirements(name):
    """The requirements on the package `name` in both distributions, extras included."""
    requirements = []
    for project in (PROJECT, CLIENT_PROJECT):
        for group in (project["dependencies"], *project["optional-dependencies"].values()):
            requirements += map(Requirement, group)
    return [requirement for requirement in requirements if requirement.name == name]


def test_client_requirements_match_full_distribution():
    assert CLIENT_PROJECT["requires-python"] == PROJECT["requires-python"]
    assert set(CLIENT_PROJECT["dependencies"]) < set(PROJECT["dependencies"])


@pytest.mark.parametrize(("name", "version"), GPU_IMAGE_VERSIONS.items())
def test_requirements_admit_gpu_image_version(name, version):
    requirements = find_requirements(name)
    assert requirements
    assert all(version in requirement.specifier for requirement in requirements)


def test_stubs_load_under_minimum_protobuf_version():
    (lower_bound,) = find_requirements("protobuf")[0].specifier
    stub_paths = list(ROOT.glob("client/lossd/v1/*_pb2.py"))
    assert stub_paths
    for path in stub_paths:
        generator_version = re.search(r"Protobuf Python Version: (\S+)", path.read_text())[1]
        assert Version(generator_version) <= Version(lower_bound.version)


def test_make_reports_missing_interpreter(tmp_path, monkeypatch):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".python-version").write_text("3.999\n")
    # An enclosing `make test PYTHON=...` exports its variables.
    monkeypatch.delenv("MAKEFLAGS", raising=False)
    monkeypatch.delenv("PYTHON", raising=False)
    process = subprocess.run([require_program("make"), "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode != 0
    assert "cannot run python3.999" in process.stderr
    assert "make PYTHON=" in process.stderr
    assert not (tmp_path / ".venv").exists()
