"""Authenticates bearer tokens, and identifies callers."""

from collections.abc import Awaitable, Callable
from hashlib import sha256
from hmac import compare_digest
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from lossd import InvalidInput
from lossd._protocol.credentials import TOKEN_FORMAT, TOKEN_PATTERN
from lossd_server.service.reloading import Reloadable

ANONYMOUS = "anonymous"
_HEALTH_METHOD_PREFIX = "/grpc.health.v1.Health/"


class Caller(NamedTuple):
    """The client of a stream.

    Attributes:
        name: For metrics and logs: the token's name, else the certificate's common name, else `ANONYMOUS`.
        key: Callers with equal keys have one share of the server. It is the name, or else the connection.
        peer: The client's end of the gRPC connection.
        token_digest: None if the server requires no token.
    """

    name: str
    key: str
    peer: str
    token_digest: bytes | None = None


class TokenStore:
    """The tokens of a token file, stored as digests so that comparisons take constant time."""

    def __init__(self, path: Path) -> None:
        try:
            lines = path.read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise InvalidInput(f"--token-file {path} cannot be read: {reason}", "token_file") from None
        self._name_by_digest: dict[bytes, str] = {}
        for line_number, line in enumerate(map(str.strip, lines), 1):
            if not line or line.startswith("#"):
                continue
            token, *name = line.split(maxsplit=1)
            if not TOKEN_PATTERN.fullmatch(token):
                raise InvalidInput(
                    f"--token-file {path} has an invalid token on line {line_number}, "
                    f"expected {TOKEN_FORMAT}",
                    "token_file",
                )
            if _hash_token(token) in self._name_by_digest:
                raise InvalidInput(f"--token-file {path} repeats a token on line {line_number}", "token_file")
            self._name_by_digest[_hash_token(token)] = name[0] if name else f"line-{line_number}"
        if not self._name_by_digest:
            raise InvalidInput(
                f"--token-file {path} contains no token. Write one per line, each with an optional name",
                "token_file",
            )

    def get_token_name(self, presented_digest: bytes | None) -> str | None:
        """Returns the name of the token with this digest, or None if there is none."""
        matched_name = None
        for digest, name in self._name_by_digest.items():
            if compare_digest(presented_digest or b"", digest):
                matched_name = name
        return matched_name


class Authenticator:
    """Identifies callers. Without `tokens`, it accepts all."""

    def __init__(self, tokens: Reloadable[TokenStore] | None) -> None:
        self.tokens = tokens

    def identify_caller(self, context: Any) -> Caller:
        """Returns the caller of an RPC. `refresh_caller` tells whether its token is valid."""
        peer = context.peer()
        if self.tokens:
            caller = Caller("", "", peer, _hash_bearer_token(context.invocation_metadata()))
            return self.refresh_caller(caller) or caller
        if common_names := context.auth_context().get("x509_common_name"):
            name = common_names[0].decode(errors="replace")
            return Caller(name, name, peer)
        return Caller(ANONYMOUS, peer, peer)

    def refresh_caller(self, caller: Caller) -> Caller | None:
        """Returns `caller` with its token's current name, or None if the token is not valid now."""
        if not self.tokens:
            return caller
        name = self.tokens.value.get_token_name(caller.token_digest)
        return caller._replace(name=name, key=name) if name else None


def _hash_bearer_token(metadata: Any) -> bytes | None:
    header = next((value for key, value in metadata or () if key == "authorization"), "")
    scheme, _, token = header.partition(" ")
    return _hash_token(token.strip()) if scheme.lower() == "bearer" else None


def _hash_token(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()


class AuthenticationInterceptor(grpc.aio.ServerInterceptor):
    """Routes calls without a valid token, except health checks, to `reject` before any message is read."""

    def __init__(self, tokens: Reloadable[TokenStore], reject: Callable[[Any, Any], Awaitable[None]]) -> None:
        self._tokens = tokens
        self._rejection_handler: Any = grpc.stream_stream_rpc_method_handler(reject)

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        call = handler_call_details
        if call.method.startswith(_HEALTH_METHOD_PREFIX) or self._tokens.value.get_token_name(
            _hash_bearer_token(call.invocation_metadata)
        ):
            return await continuation(call)
        return self._rejection_handler
