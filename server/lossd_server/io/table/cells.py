"""The spellings of numbers and missing values. Each pattern is valid for both `re` and Arrow's RE2."""

import re
from collections.abc import Sequence

THOUSANDS_PATTERNS = {".": "[,' \u00a0\u202f]", ",": "[.' \u00a0\u202f]"}
NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"(?i)^(?:[-+−]?(?:(?:(?:\d+|[1-9]\d?\d?(?:{group}\d{{3}})+)(?:[{decimal}]\d*)?|[{decimal}]\d+)"
        r"(?:e[-+]?\d+)?|inf|infinity|nan)|true|false)$"
    )
    for decimal, group in THOUSANDS_PATTERNS.items()
}
# The markers of R, pandas, databases and spreadsheets.
MISSING_VALUE_PATTERN = re.compile(r"(?i)^(?:|n/?a|nan|<na>|null|#n/a|#[a-z/0]+[!?]|[-?])$")
# A number with a unit or a currency, such as 5%, $1,200.50 or 3 kg.
QUANTITY_PATTERN = re.compile(r"^[^\w\s]{0,2} ?\d+(?:[.,]\d{3})*(?:[.,]\d+)? ?[^\d\s.]{0,3}$")
FORMULA_START = r"[-+=@\t\r]"
"""Spreadsheets evaluate a cell that starts with one of these (OWASP, "CSV Injection")."""


def is_number(cell: str) -> bool:
    return any(pattern.match(cell) for pattern in NUMBER_PATTERNS.values())


def is_integer(cell: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,18}", cell) is not None


def is_missing(cell: str) -> bool:
    return MISSING_VALUE_PATTERN.match(cell) is not None


def is_counter(cells: Sequence[str]) -> bool:
    """Whether `cells` are consecutive integers from 0 or 1."""
    return any(list(cells) == [str(start + step) for step in range(len(cells))] for start in (0, 1))
