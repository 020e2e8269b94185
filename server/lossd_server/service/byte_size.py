"""Parses and formats sizes such as `4GiB`."""

import re
from decimal import Decimal

from lossd import InvalidInput

_PREFIXES = "KMGT"
_SIZE_PATTERN = re.compile(rf"([0-9]{{1,18}}(?:\.[0-9]+)?) *(?:([{_PREFIXES}])(i)?)?B?", re.IGNORECASE)


def parse_byte_size(flag: str, text: str) -> int:
    """Converts the value of `flag`, with an optional decimal or binary unit, to bytes."""
    if match := _SIZE_PATTERN.fullmatch(text.strip()):
        number, prefix, is_binary = match.groups()
        exponent = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
        size = int(Decimal(number) * (1024 if is_binary else 1000) ** exponent)
        if 0 < size < 1 << 62:
            return size
    raise InvalidInput(
        f"{flag} must be a positive number of bytes or a size such as 4GiB or 500MB, got {text!r}",
        flag.removeprefix("--").replace("-", "_"),
    )


def format_byte_size(size: int) -> str:
    """Formats 2048 as "2048 bytes (2 KiB)"."""
    exponent = min(max(size.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if not exponent:
        return f"{size} bytes"
    return f"{size} bytes ({size / 1024**exponent:.4g} {_PREFIXES[exponent - 1]}iB)"
