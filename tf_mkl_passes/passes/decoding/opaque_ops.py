"""Sets a draft's assertions and conditionals apart, each as one op that TensorFlow runs."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from ...analysis.exactness import INPUT_NEEDS, VALUES, ZEROS
from ...graph import ops
from ...graph.families import BRANCHES, PRODUCTS
from ...graph.ir import Node, Value
from ...graph.module import Module
from ...graph.walks import reach
from ...ops.memos.lowering import stock_ops
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement
from ...rewriting.refusals import require
from .draft import Draft


def is_plain(node: Node) -> bool:
    """Whether a session of our own can run it. A user's op may have state without saying so."""
    known = ops.definition(node.op)
    is_stock = hasattr(tf.raw_ops, node.op) or node.op.startswith(("Xla", "_"))
    types = {value.dtype for value in (*node.inputs, *node.outputs)}
    is_pure = known and (not known.is_stateful or node.op in ("Assert", *BRANCHES))
    has_call = node.op not in BRANCHES and any(ops.called_functions(node.attrs))
    is_opaque = has_call or node.op == "PyFuncStateless" or types & {None, tf.resource, tf.variant}
    return bool(is_pure and is_stock and not is_opaque)


def lowered_conditionals(nodes: Iterable[Node]) -> list[list[Node]]:
    """The nodes of each, from its Switch nodes to its Merge nodes."""
    switches = defaultdict[Value, list[Node]](list)
    for node in [node for node in nodes if node.op == "Switch"]:
        switches[node.inputs[1]].append(node)
    found = []
    for own in switches.values():
        found.append([*reach(own, lambda node: () if node.op == "Merge" else node.readers())])
        is_flat = all(n in own or n.op not in ("Switch", "NextIteration") for n in found[-1])
        require(is_flat, "it has a conditional inside a conditional")
    return found


def _opaque(
    draft: Draft, nodes: Sequence[Node], library: Sequence[Any], checks: bool, b: Builder
) -> Replacement:
    node, _ = replacement = stock_ops(b, nodes, library)
    # No analysis can see what the ops inside do with a rounding error.
    needs = [(VALUES | ZEROS).value] * len(node.inputs)
    node.attrs[INPUT_NEEDS] = ops.AttrValue(list=ops.AttrValue.ListValue(i=needs))
    if checks:
        draft.engine.wait_for(draft.graph.sink, node)
    return replacement


def set_apart(draft: Draft, module: Module) -> None:
    position = {node: i for i, node in enumerate(draft.graph.ordered())}
    groups = lowered_conditionals(position)
    alone = position.keys() - {node for group in groups for node in group}
    groups += [[node] for node in position if node in alone and node.op in ("Assert", *BRANCHES)]
    for group in groups:
        nodes = sorted(group, key=position.__getitem__)
        names = module.reachable(name for node in nodes for name in module.callees(node))
        called = (node for name in names for node in module.functions[name].nodes.values())
        inner = [node for node in (*nodes, *called) if not node.fed]
        is_known = all(node.bodies for node in nodes if node.op in BRANCHES)
        is_light = all(is_plain(node) and node.op not in PRODUCTS for node in inner)
        require(is_known and is_light, "it has a conditional with a product or a side effect")
        checks = any(node.op == "Assert" for node in inner)
        build = functools.partial(
            _opaque, draft, nodes, [*map(module.definitions.get, names)], checks
        )
        made = draft.engine.replace("loop", nodes, build, takes_name=False, keeps_effects=True)
        require(made is not None, "one of its conditionals cannot be set apart")
    draft.engine.prune([*draft.graph.nodes.values()])
