"""The manual's samples and links, the docstring examples, and the API reference."""

import asyncio
import doctest
import inspect
import pkgutil
import re
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import pytest

import lossd
import lossd_server
from tests.optional import require_package
from tests.servers import build_environment

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
SAMPLE_PATTERN = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
API_ROW_PATTERN = re.compile(r"^\| `(lossd[\w.]+)(\(.*?\))?` \| (.*?) \|", re.MULTILINE)
API_ROWS = {
    name: (signature, second_cell)
    for name, signature, second_cell in API_ROW_PATTERN.findall((ROOT / "docs/api.md").read_text("utf-8"))
}


def extract_samples(page):
    return SAMPLE_PATTERN.findall(page.read_text("utf-8"))


def get_framework(name):
    """Returns the optional package that the public name `name` requires, or None."""
    module_name = name.split(".")[1]
    return module_name if module_name in ("torch", "jax") else None


def get_field_names(cls):
    properties = [name for name, value in vars(cls).items() if isinstance(value, property | cached_property)]
    return [name for name in (*cls.__annotations__, *properties) if not name.startswith("_")]


def format_signature(function):
    """Returns the signature without annotations and without `self`."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


@pytest.mark.parametrize("page", [*filter(extract_samples, PAGES)], ids=lambda page: page.name)
def test_samples_run(page, server, tmp_path):
    program = "\n".join(extract_samples(page))
    for package in re.findall(r"^(?:import|from) (torch|jax|sklearn|transformers)", program, re.MULTILINE):
        require_package(package)
    (tmp_path / "samples.py").write_text(program, "utf-8")
    subprocess.run(
        [sys.executable, "samples.py"],
        cwd=tmp_path,
        env=build_environment({"LOSSD_ADDRESS": server.address}),
        check=True,
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_api_reference_lists_every_public_name():
    names = {f"{module.__name__}.{name}" for module in (lossd, lossd_server) for name in module.__all__}
    for cls in (lossd.Client, lossd.Linear):
        names |= {f"lossd.{cls.__name__}.{name}" for name in dir(cls) if not name.startswith("_")}
    assert names <= API_ROWS.keys()


@pytest.mark.parametrize("name", API_ROWS)
def test_api_reference_matches_source(name):
    if framework := get_framework(name):
        require_package(framework)
    (signature, second_cell), value = API_ROWS[name], pkgutil.resolve_name(name)
    if signature:
        assert signature == format_signature(value)
    elif not isinstance(value, type):
        assert isinstance(value, property | cached_property | str), "a function requires a signature"
    elif not issubclass(value, Exception):
        assert set(re.findall(r"`(\w+)`", second_cell)) == set(get_field_names(value))


@pytest.mark.parametrize("framework", [None, "torch", "jax"])
def test_docstring_examples_run(framework, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOSSD_ADDRESS", server.address)
    namespace = {"lossd": lossd, "lossd_server": lossd_server, "asyncio": asyncio}
    namespace["InvalidInput"] = lossd.InvalidInput
    if framework:
        namespace[framework] = require_package(framework)
    runner = doctest.DocTestRunner()
    with lossd.Client(server.address) as client:
        # The example of TLS requires certificate files.
        for name in sorted(API_ROWS.keys() - {"lossd.TLS"}):
            if get_framework(name) == framework:
                docstring, variables = (
                    pkgutil.resolve_name(name).__doc__ or "",
                    namespace | {"client": client},
                )
                runner.run(doctest.DocTestParser().get_doctest(docstring, variables, name, None, None))
    assert runner.tries > 0
    assert runner.failures == 0
