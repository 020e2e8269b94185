"""Test dependencies that `make test` does not install. CI sets LOSSD_TEST_EVERYTHING to forbid skipping."""

import importlib
import os
import shutil

import pytest


def require_package(name):
    """Imports the module `name`. If it is missing, the test skips, or fails in CI."""
    if os.environ.get("LOSSD_TEST_EVERYTHING"):
        return importlib.import_module(name)
    return pytest.importorskip(name, reason=f"{name} is not installed; .ci/run installs it")


def require_program(name):
    """Returns the path of the executable `name`. If it is missing, the test skips, or fails in CI."""
    if path := shutil.which(name):
        return path
    end_test = pytest.fail if os.environ.get("LOSSD_TEST_EVERYTHING") else pytest.skip
    return end_test(f"{name} is not on PATH")
