"""Parses HOST:PORT without resolving the host."""

import re
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

from lossd._errors import InvalidInput, get_argument_name

DEFAULT_PORT = 50051
_ADDRESS_PATTERN = re.compile(
    r"(?:\[(?P<v6>[0-9a-f:.]+(?:%\w+)?)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?", re.I
)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def ip(self) -> IPv4Address | IPv6Address | None:
        """The IP address, or None if `host` is a host name."""
        try:
            return ip_address(self.host)
        except ValueError:
            return None

    @property
    def is_loopback(self) -> bool:
        """Whether `host` is a loopback address or `localhost`. Other names may resolve to any host."""
        return self.host.lower() == "localhost" if self.ip is None else self.ip.is_loopback


def parse_address(label: str, text: str) -> Address:
    """Parses `text`, the value of the parameter or flag `label`."""
    match = _ADDRESS_PATTERN.fullmatch(text.strip()) if isinstance(text, str) else None
    if match is None or (port := int(match["port"] or DEFAULT_PORT)) > 0xFFFF:
        raise InvalidInput(
            f"{label} must be HOST:PORT, such as localhost:50051 or [::1]:50051, got {text!r}",
            get_argument_name(label),
        )
    return Address(match["v6"] or match["name"], port)
