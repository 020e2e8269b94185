"""The request fields that a server of version 0.1.0 would ignore, and that a response therefore confirms."""

from collections.abc import Iterable

EXTENSION_OPTIONS = {
    **{
        name: name for name in ("temperature", "softcap", "entropy", "z_loss", "gamma", "alpha", "pos_weight")
    },
    "predict": "predict",
    "label_indices": "SparseLabels",
    "teacher_weight": "Teacher",
    "teacher_digest": "Teacher",
}
"""For each such field, its name in a response's `applied_options`."""


def find_extension_options(field_names: Iterable[str]) -> list[str]:
    return [EXTENSION_OPTIONS[name] for name in field_names if name in EXTENSION_OPTIONS]
