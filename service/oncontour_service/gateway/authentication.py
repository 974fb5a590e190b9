"""Resolving a bearer token to a principal, and printing the sign-in link."""

import hmac
import math
import sys

from fastapi import Request

from oncontour_core.jobs.principals import Principal
from oncontour_service import api_keys
from oncontour_service.gateway.tokens import TokenStore
from oncontour_service.settings import ServiceSettings

_LOGGED_LINK_LIFETIME_SECONDS = 3600


def get_bearer_token(request: Request) -> str:
    """Return the token of `Authorization: Bearer TOKEN`, or an empty string."""
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


class Authenticator:
    """Holds the API keys, the sessions and the sign-in links. Generates the key if none is set."""

    def __init__(self, settings: ServiceSettings) -> None:
        self.uses_generated_key = not settings.http.api_keys
        if self.uses_generated_key:
            api_keys.ensure_key_file(settings.data_dir)
        self.sessions = TokenStore("session-")
        self.links = TokenStore("link-")
        self._keys = api_keys.read_api_keys(settings)
        self._key_path = api_keys.get_key_path(settings.data_dir)
        self._base_url = ""

    def authenticate_token(self, token: str, address: str) -> Principal | None:
        """Return the principal that a key, session token or link token stands for, or None."""
        for key_name, key in self._keys.items():
            if hmac.compare_digest(key.encode(), token.encode("latin-1")):
                return Principal.from_api_key(key_name, address, "key")
        if (name := self.sessions.find_name(token)) is not None:
            return Principal.from_api_key(name, address, "session")
        if (name := self.links.find_name(token)) is not None:
            return Principal.from_api_key(name, address, "link")
        return None

    def is_temporary_token(self, token: str) -> bool:
        """Whether `token` has the form of a session or link token, valid or not."""
        return token.startswith((self.sessions.prefix, self.links.prefix))

    def print_sign_in_link(self, base_url: str) -> None:
        """Print a single-use link on standard output, unless `http.api_keys` is set.

        The link never holds the key, since browsers keep addresses in their history. Output that
        is no terminal may be collected with the logs, so a link that is printed there expires.
        """
        if not self.uses_generated_key:
            return
        self._base_url = base_url
        lifetime_seconds = math.inf if sys.stdout.isatty() else _LOGGED_LINK_LIFETIME_SECONDS
        token = self.links.issue_token(
            api_keys.GENERATED_KEY_NAME, lifetime_seconds=lifetime_seconds
        )
        sys.stdout.write(
            f"To sign in, open this link. It works once:\n    {base_url}/#token={token}\n"
            f"Or enter the API key, which is in {self._key_path}\n"
        )
        sys.stdout.flush()

    def consume_link(self, token: str) -> None:
        """Revoke a link's token. On a terminal, print a link for the next sign-in."""
        self.links.revoke_token(token)
        if sys.stdout.isatty():
            self.print_sign_in_link(self._base_url)
