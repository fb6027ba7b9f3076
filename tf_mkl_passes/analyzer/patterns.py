"""`analyze`: counts a graph's connected sets of nodes by shape."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tensorflow as tf

from ..base.errors import Error
from ..models.signatures import ancestors
from . import links, signature, subgraphs

LARGEST_SIZE = 64
DEFAULT_BUDGET = 200_000
_EXAMPLES = 3


@dataclasses.dataclass(frozen=True)
class Pattern:
    count: int
    signature: str
    # The node names of a few of the sets.
    examples: tuple[tuple[str, ...], ...] = dataclasses.field(default=(), compare=False)
    # The time spent in the nodes of all the sets, where that was measured.
    seconds: float | None = dataclasses.field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.count} {self.signature}"


def analyze(
    graph_def: Any, size: int = 3, *, compute_only: bool = False, budget: int = DEFAULT_BUDGET
) -> list[Pattern]:
    """The patterns of `size` nodes in a GraphDef or MetaGraphDef, most frequent first.

    `compute_only` leaves out constants, inputs, variables and identities. `budget` bounds the sets
    tried around any one node.
    """
    if not isinstance(graph_def, tf.compat.v1.GraphDef | tf.compat.v1.MetaGraphDef):
        raise Error(f"expected a GraphDef or MetaGraphDef, not {type(graph_def).__name__}")
    if size > LARGEST_SIZE:
        raise Error(f"size {size} is too large: the most is {LARGEST_SIZE}")
    return count(read([graph_def], compute_only), size, budget) if size >= 1 else []


def read(protos: Iterable[Any], compute_only: bool) -> links.LinkGraph:
    graph = links.read(map(_pruned, protos))
    if compute_only:
        graph.keep_only_compute()
    return graph


def _pruned(proto: Any) -> Any:
    if isinstance(proto, tf.compat.v1.GraphDef):
        return proto
    if "train_op" not in proto.collection_def:
        return proto.graph_def
    if not (roots := proto.collection_def["train_op"].node_list.value):
        return proto.graph_def
    return tf.compat.v1.GraphDef(
        node=ancestors(proto.graph_def, roots), library=proto.graph_def.library
    )


def count(
    graph: links.LinkGraph,
    size: int,
    budget: int = DEFAULT_BUDGET,
    progress: Callable[[range], Iterable[int]] = iter,
    seconds: Mapping[int, float] | None = None,
) -> list[Pattern]:
    """Counts the subgraphs of this size. Given `seconds` for each node, it puts the slowest
    first."""
    canonical = functools.lru_cache(1 << 16)(signature.canonical)
    by_producer: list[dict[int, list[tuple[int, int]]]] = [{} for _ in graph.links]
    for node, inbound in enumerate(graph.links):
        for own, theirs, producer in inbound:
            by_producer[node].setdefault(producer, []).append((own, theirs))

    counts: Counter[str] = Counter()
    examples: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    covered: dict[str, set[int]] = defaultdict(set)
    for found in subgraphs.connected_sets(graph, size, budget, progress):
        members = sorted(found)
        inner = tuple(
            tuple(
                (*ports, i)
                for i, other in enumerate(members)
                for ports in by_producer[m].get(other, ())
            )
            for m in members
        )
        text = canonical(tuple(graph.ops[m] for m in members), inner)
        counts[text] += 1
        names = tuple(sorted(graph.names[m] for m in members))
        examples[text] = sorted([*examples[text], names])[:_EXAMPLES]
        if seconds is not None:
            covered[text].update(members)

    def time_of(text: str) -> float | None:
        return None if seconds is None else sum(seconds.get(node, 0.0) for node in covered[text])

    patterns = [
        Pattern(n, text, tuple(examples[text]), time_of(text)) for text, n in counts.items()
    ]
    return sorted(patterns, key=lambda p: (-(p.seconds or 0), -p.count, p.signature))
