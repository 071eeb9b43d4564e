"""Who goes first. A scheduler plugin is a class like these."""

from typing import Protocol

from octavo_protocol import Request


class Policy(Protocol):
    honours_priority: bool
    """If not, a request that sets a priority is refused."""

    def rank(self, request: Request) -> float:
        """Asked once, on arrival. Lower runs first, and preempts higher. Equals go in order of arrival."""


class FirstCome:
    honours_priority = False

    def rank(self, request: Request) -> float:
        return 0


class Priority:
    honours_priority = True

    def rank(self, request: Request) -> float:
        return request.priority
