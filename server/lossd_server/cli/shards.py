"""Expands the wildcards in a command's file arguments into shards."""

import glob
import re
from dataclasses import replace
from pathlib import Path

from lossd_server.cli.dataset import InputArguments
from lossd_server.io.array_spec import ArraySpec, format_names

WILDCARD_PATTERN = re.compile(r"[*?[]")


def expand_shards(arguments: InputArguments) -> list[InputArguments]:
    """Returns the arguments of each shard. Files are paired by the text that their wildcards match."""
    matches = {
        name: files for name, text in arguments.arrays.items() if text and (files := _expand_pattern(text))
    }
    if not matches:
        return [arguments]
    for name in ("scores", "labels"):
        if name not in matches:
            spec = ArraySpec.parse(arguments.arrays[name] or "")
            raise spec.build_error("another argument has a wildcard, so this one needs a wildcard too")
    keys = matches["scores"].keys()
    for name, files in matches.items():
        if unpaired := sorted(files.get(key) or matches["scores"][key] for key in keys ^ files.keys()):
            spec = ArraySpec.parse(arguments.arrays[name] or "")
            raise spec.build_error(f"these shards have no counterpart: {format_names(unpaired, 3)}")
    shards = [{**arguments.arrays, **{name: files[key] for name, files in matches.items()}} for key in keys]
    return [replace(arguments, arrays=arrays, is_quiet=index > 0) for index, arrays in enumerate(shards)]


def _expand_pattern(text: str) -> dict[tuple[str, ...], str]:
    """Returns each `FILE[:name]` by the text of its wildcards, or nothing if `text` is not a pattern."""
    spec = ArraySpec.parse(text)
    if spec.path.exists() or not WILDCARD_PATTERN.search(str(spec.path)):
        return {}
    pattern = spec.path.expanduser()
    literals = re.split(r"(?:\*\*/|[*?]|\[.+?\])+", str(pattern))
    key_pattern = re.compile("(.*)".join(map(re.escape, literals)), re.DOTALL)
    # `Path.glob` does not take an absolute pattern.
    paths = sorted(glob.glob(str(pattern), recursive=True))  # noqa: PTH207
    if not paths:
        raise spec.build_error("no file matches the pattern")
    return {
        match.groups() if (match := key_pattern.fullmatch(path)) else (path,): str(
            ArraySpec(Path(path), spec.name)
        )
        for path in paths
    }
