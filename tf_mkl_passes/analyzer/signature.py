"""A text that two small graphs share exactly when they are isomorphic."""

from collections.abc import Sequence
from typing import Any

from .links import CONTROL, Link

Colours = list[int]


def _ranks(keys: Sequence[Any]) -> Colours:
    rank = {key: i for i, key in enumerate(sorted(set(keys)))}
    return [rank[key] for key in keys]


def text(ops: Sequence[str], links: Sequence[Sequence[Link]], ranks: Sequence[int]) -> str:
    def port(number: int) -> object:
        return "C" if number == CONTROL else number

    parts = []
    for node in sorted(range(len(ops)), key=ranks.__getitem__):
        inbound = sorted((own, theirs, ranks[producer]) for own, theirs, producer in links[node])
        described = "".join(f"[i{port(own)}:o{port(theirs)}:{r}]" for own, theirs, r in inbound)
        parts.append(f"{ranks[node]}:{ops[node]}{described},")
    return "".join(parts)


def canonical(ops: Sequence[str], links: Sequence[Sequence[Link]]) -> str:
    """Tells nodes apart by their surroundings, and tries each way to break the ties that remain.

    Two ways that give one text reveal a symmetry, which spares trying the ways that it maps to.
    """
    nodes = range(len(ops))
    ends: list[list[tuple[int, int, int, int]]] = [[] for _ in nodes]
    for node in nodes:
        for own, theirs, producer in links[node]:
            ends[node].append((1, own, theirs, producer))
            ends[producer].append((0, own, theirs, node))

    def refined(colours: Colours) -> Colours:
        while True:
            views = [tuple(sorted((*end[:3], colours[end[3]]) for end in ends[n])) for n in nodes]
            finer = _ranks(list(zip(colours, views, strict=True)))
            if max(finer) in (max(colours), len(ops) - 1):
                return finer
            colours = finer

    leaves: dict[str, tuple[list[int], Colours]] = {}
    symmetries: list[list[int]] = []

    def search(colours: Colours, path: list[int]) -> int:
        """Returns the depth to go back to."""
        tied = min((c for c in colours if colours.count(c) > 1), default=None)
        if tied is None:
            other_path, other = leaves.setdefault(text(ops, links, colours), (path, colours))
            if other is colours:
                return len(path)
            symmetries.append([other.index(colour) for colour in colours])
            return next(i for i, (a, b) in enumerate(zip(path, other_path, strict=False)) if a != b)
        covered: set[int] = set()
        for node in nodes:
            if colours[node] != tied or node in covered:
                continue
            split = _ranks([(colour, other != node) for other, colour in enumerate(colours)])
            if (depth := search(refined(split), [*path, node])) < len(path):
                return depth
            usable = [s for s in symmetries if all(s[fixed] == fixed for fixed in path)]
            covered.add(node)
            while fresh := {s[each] for s in usable for each in covered} - covered:
                covered |= fresh
        return len(path)

    search(refined(_ranks(ops)), [])
    return min(leaves)
