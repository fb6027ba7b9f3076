"""Why a match is left alone, as data."""

import dataclasses
from typing import NoReturn


@dataclasses.dataclass(frozen=True)
class Decline:
    """`code` is a key of base/advice.py."""

    code: str
    text: str


class Refused(Exception):
    """Ends a rule's check. The engine records the reason."""

    def __init__(self, reason: Decline) -> None:
        self.reason = reason


def refuse(code: str, text: str) -> NoReturn:
    raise Refused(Decline(code, text))


def require(condition: object, text: str, code: str = "unsupported") -> None:
    if not condition:
        refuse(code, text)


def unsupported(text: str) -> Decline:
    return Decline("unsupported", text)
