"""Lists each connected set of nodes of one size, once."""

import math
from collections.abc import Callable, Iterable, Iterator

from ..base.errors import Error
from .links import LinkGraph


def connected_sets(
    graph: LinkGraph, size: int, budget: int, progress: Callable[[range], Iterable[int]]
) -> Iterator[tuple[int, ...]]:
    """Grows sets from each node in turn, using only nodes that have not had their turn.

    A set is extended only by neighbours that no earlier member could have added (Wernicke's ESU),
    so none is met twice. `budget` bounds the sets tried from any one node.
    """
    groups = [list(graph.groups(node)) for node in range(len(graph.names))]
    neighbours: list[set[int]] = [set() for _ in graph.names]
    for node, links in enumerate(graph.links):
        # No set can use a link whose group is too large to fit beside the node.
        barred = {node}.union(*(group for group in groups[node] if len(group | {node}) > size))
        for producer in {link[2] for link in links} - barred:
            neighbours[node].add(producer)
            neighbours[producer].add(node)

    def too_many(node: int) -> Error:
        return Error(
            f"node {graph.names[node]!r} is linked to {len(neighbours[node])} others, which makes "
            f"more than {budget:,} sets of {size}; use a smaller size, leave out constants and "
            "identities (--compute-only), or raise the budget (--budget)"
        )

    def can_be_completed(inside: set[int], passed_over: set[int]) -> bool:
        begun = (group for node in inside for group in groups[node] if group & inside)
        needed = inside.union(*begun)
        return len(needed) <= size and needed.isdisjoint(passed_over)

    # Busy nodes go first, so that an explosion is met at once and in one turn.
    nodes = [node for node in range(len(graph.names)) if node not in graph.left_out]
    nodes.sort(key=lambda node: -len(neighbours[node]))
    if nodes and math.comb(len(neighbours[nodes[0]]), size - 1) > budget:
        raise too_many(nodes[0])
    done: set[int] = set()
    for turn in progress(range(len(nodes))):
        start = nodes[turn]
        done.add(start)
        first = [*neighbours[start] - done]
        stack: list[tuple[tuple[int, ...], list[int], set[int]]] = [
            ((start,), first, {start, *first})
        ]
        tried = 0
        while stack:
            members, candidates, reached = stack.pop()
            tried += len(candidates) if len(members) < size else 0
            if tried > budget:
                raise too_many(max(members, key=lambda node: len(neighbours[node])))
            if len(members) == size:
                inside = set(members)
                if all(g <= inside or g.isdisjoint(inside) for m in members for g in groups[m]):
                    yield members
            elif len(members) + 1 == size:
                stack += [((*members, node), candidates, reached) for node in candidates]
            elif can_be_completed(set(members), reached.difference(members, candidates)):
                for i, node in enumerate(candidates):
                    fresh = neighbours[node] - reached - done
                    stack.append(((*members, node), [*candidates[:i], *fresh], reached | fresh))
