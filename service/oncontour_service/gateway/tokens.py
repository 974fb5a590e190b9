"""Expiring bearer tokens, for browser sessions and sign-in links. A restart revokes them all."""

import hashlib
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class _Grant:
    name: str
    expires_at: float


class TokenStore:
    """Tokens that start with `prefix`. It is not thread-safe: use it on the event loop."""

    def __init__(self, prefix: str, *, clock: Callable[[], float] = time.monotonic) -> None:
        self.prefix = prefix
        self._clock = clock
        self._grants: dict[bytes, _Grant] = {}

    def issue_token(self, name: str, *, lifetime_seconds: float) -> str:
        """Return a new token that authenticates as the key `name`."""
        now = self._clock()
        self._grants = {
            digest: grant for digest, grant in self._grants.items() if grant.expires_at > now
        }
        token = self.prefix + secrets.token_hex(24)
        self._grants[_hash_token(token)] = _Grant(name, now + lifetime_seconds)
        return token

    def find_name(self, token: str) -> str | None:
        """Return the key name of a valid token, or None. A lookup does not extend its lifetime."""
        grant = self._grants.get(_hash_token(token))
        return grant.name if grant and grant.expires_at > self._clock() else None

    def set_expiry(self, token: str, *, lifetime_seconds: float) -> None:
        """Make a valid token expire `lifetime_seconds` from now. An expired one stays expired."""
        if self.find_name(token) is not None:
            self._grants[_hash_token(token)].expires_at = self._clock() + lifetime_seconds

    def revoke_token(self, token: str) -> None:
        """Make `token` invalid. An unknown token is ignored."""
        self._grants.pop(_hash_token(token), None)


def _hash_token(token: str) -> bytes:
    """A dictionary lookup is not constant-time, so it must not compare the secret itself."""
    return hashlib.sha256(token.encode()).digest()
