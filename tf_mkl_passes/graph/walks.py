"""The one walk over a graph, in whatever form and direction."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def reach(starts: Iterable[T], step: Callable[[T], Iterable[T]]) -> dict[T, None]:
    """The starts and all that steps lead to from them, nearest first."""
    found = dict.fromkeys(starts)
    queue = list(found)
    for item in queue:
        for other in step(item):
            if other not in found:
                found[other] = None
                queue.append(other)
    return found
