"""The exceptions that a call can raise."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches

MIN_SUGGESTION_SIMILARITY = 0.75


class Error(Exception):
    """The base class of lossd's exceptions."""


class InvalidInput(Error, ValueError):
    """The request is invalid or exceeds a fixed limit, so a retry cannot succeed.

    Attributes:
        argument: The name of the invalid parameter, or None.
        index: The index of the invalid element in that parameter, or None. A scalar has the index `()`.

    Example:
        >>> try:
        ...     client.evaluate([[0.0, 1.0]], [7])
        ... except InvalidInput as error:
        ...     print(error.argument, error.index)
        labels (0,)
    """

    def __init__(
        self, message: str = "", argument: str | None = None, index: tuple[int, ...] | None = None
    ) -> None:
        super().__init__(message)
        self.argument = argument
        self.index = index


class Unavailable(Error):
    """No server could be reached before the timeout."""


class Overloaded(Error):
    """The server's queue or memory was full until the timeout."""


class DeadlineExceeded(Error):
    """The server did not respond before the timeout."""


class Unauthenticated(Error):
    """The server requires credentials, and those of the client are missing or invalid."""


class MissingHead(Error):
    """The request's `head_digest` is not in the server's cache. The client retries with the head inline."""


def get_argument_name(label: str) -> str:
    """Returns the parameter that `label` refers to: "tls_key" for "--tls-key", and "tls" for "tls key"."""
    return label.split()[0].removeprefix("--").replace("-", "_")


def build_unknown_name_error(
    argument: str, name: str, known: Collection[str], synonyms: Mapping[str, str] = {}
) -> InvalidInput:
    """Builds the error for an unknown name, with a suggestion if a valid name is similar.

    Args:
        argument: The parameter whose value is `name`. If `name` is itself a parameter, a description
            such as "the option"; the error's `argument` is then `name`.
        name: The unknown name.
        known: The valid names.
        synonyms: Maps the names that other libraries use to valid names.
    """
    name = name[:80]
    matches = get_close_matches(name.lower(), [*known, *synonyms], n=1, cutoff=MIN_SUGGESTION_SIMILARITY)
    matches += [candidate for candidate in known if name.lower() in candidate.split("_")]
    suggestion = f" Did you mean {synonyms.get(matches[0], matches[0])!r}?" if matches else ""
    return InvalidInput(
        f"{argument} {name!r} is unknown.{suggestion} Known: {', '.join(known)}",
        argument if argument.isidentifier() else name,
    )
