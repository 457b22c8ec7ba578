"""Who may reach the page. Anything beyond this machine needs a login."""

import secrets
from dataclasses import dataclass

from backends.errors import BadInput

DEFAULT_USER = "shoehorn"
SHORTEST_PASSWORD = 8
"""Gradio never locks out someone who keeps guessing."""


@dataclass(frozen=True)
class Access:
    """How the page is served, and its login if it has one."""

    listens: bool = False
    shares: bool = False
    login: tuple[str, str] | None = None
    is_generated: bool = False

    @classmethod
    def of(cls, listens: bool, shares: bool, auth: str | None) -> "Access":
        """From the flags. A page that others can reach gets a password if none is given."""
        if auth is None:
            is_remote = listens or shares
            return cls(listens, shares, (DEFAULT_USER, secrets.token_urlsafe(16)) if is_remote else None, is_remote)
        user, _, password = auth.partition(":")
        if not user.strip() or not password:
            raise BadInput("--auth takes USER:PASSWORD. Give both, or leave it out to have a password made.")
        return cls(listens, shares, (user.strip(), password))

    @property
    def is_remote(self) -> bool:
        return self.listens or self.shares

    @property
    def host(self) -> str:
        return "0.0.0.0" if self.listens else "127.0.0.1"

    def admits(self, user: str, password: str) -> bool:
        """Compares in constant time."""
        pairs = zip((user, password), self.login or (), strict=False)
        matches = [secrets.compare_digest(*(text.encode(errors="replace") for text in pair)) for pair in pairs]
        return matches == [True, True]

    def announcement(self, shared_address: str | None) -> list[str]:
        """The lines that tell the host who can reach the page, and how to log in."""
        lines = ["Other machines can reach it on that port. The connection is not encrypted."] if self.listens else []
        if self.shares:
            failed = "The share link could not be made: Gradio's relay, or its helper's download, was out of reach."
            lines.append(f"It is shared at {shared_address}" if shared_address else failed)
        if self.login and self.is_generated:
            lines.append(f"Log in as {self.login[0]} with the password {self.login[1]}")
        elif self.login and self.is_remote and len(self.login[1]) < SHORTEST_PASSWORD:
            lines.append("That password is short, and nothing limits guesses. Leave --auth out to have one made.")
        return lines
