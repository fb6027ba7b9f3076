"""Replaces each conditional whose outcome follows from static sizes by the branch that it takes.

That often makes more sizes static, so the caller infers shapes and tries again.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from ..graph import folding, shapes, sizes
from ..graph.ir import BACK_EDGES, Graph, Node, Value
from ..graph.walks import reach
from ..ops import KERNEL_OPS
from ..rewriting import loops
from ..rewriting.editor import Editor
from ..targets.gates import is_compiled, on_cpu

_IFS = ("If", "StatelessIf")
_CONTROL_FLOW = ("Switch", "RefSwitch", "_SwitchN", "Enter", "RefEnter")
_MOST_ELEMENTS = 64
# What these say of a number and itself.
_ON_EQUALS = {"Equal": True, "LessEqual": True, "GreaterEqual": True}
_ON_EQUALS |= {"NotEqual": False, "Less": False, "Greater": False}


def _value_of(node: Node, known: dict[Value, np.ndarray]) -> np.ndarray | None:
    result = node.output
    if node.fed or (shapes.size(result) or 0) > _MOST_ELEMENTS:
        return None
    if result.is_constant:
        return node.array
    if (numbers := sizes.contents(result)) is not None and all(
        type(n) is int for n in numbers.flat
    ):
        return numbers.astype(result.dtype.as_numpy_dtype)  # type: ignore[union-attr]
    if node.op in _ON_EQUALS and all(value.shape == () for value in node.inputs):
        first, second = map(sizes.contents, node.inputs)
        if first is not None and second is not None and first.item() == second.item():
            return np.array(_ON_EQUALS[node.op])
    if not all(value in known for value in node.inputs) or not node.inputs:
        return None
    arrays = [known[value] for value in node.inputs]
    return arrays[0] if node.op == "Identity" else folding.evaluate_on(node, arrays)


def _outcomes(order: Sequence[Node]) -> dict[Value, bool]:
    """The truth values that are known without running the graph."""
    known: dict[Value, np.ndarray] = {}
    for node in order:
        if len(node.outputs) == 1 and (array := _value_of(node, known)) is not None:
            known[node.output] = array
    return {v: bool(array) for v, array in known.items() if v.dtype == tf.bool and not array.ndim}


def _inline_branch(editor: Editor, node: Node, outcome: bool) -> bool:
    graph, branch = editor.graph, node.bodies.get("then_branch" if outcome else "else_branch")
    is_fetched = graph.sink in node.data_readers()
    if not branch or node.fed or is_fetched or not on_cpu(node) or is_compiled(node.attrs):
        return False
    inner = branch.nodes.values()
    if loops.have_effects(inner) or any(each.op in KERNEL_OPS for each in inner):
        return False
    name = node.name
    editor.inline(node, branch, node.inputs[1:])
    done = graph.nodes[name]
    if not done.controls and not graph.is_pinned(done):
        editor.release_waiters(done)
        editor.remove_unread([done])
    return True


def _dead_values(
    order: Sequence[Node], taken: Mapping[Node, Value]
) -> tuple[set[Value], set[Node]]:
    """The values and the nodes of the branches that are not taken."""
    values = {
        value for switch, live in taken.items() for value in switch.outputs if value is not live
    }
    nodes: set[Node] = set()
    for node in order:
        if node.op == "Merge":
            is_dead = values.issuperset(v for v in node.inputs if v.node.op not in BACK_EDGES)
        else:
            is_dead = not (values.isdisjoint(node.inputs) and nodes.isdisjoint(node.controls))
        if is_dead:
            nodes.add(node)
            values.update(node.outputs)
    return values, nodes


def _remove_switches(editor: Editor, order: Sequence[Node], taken: Mapping[Node, Value]) -> bool:
    """Takes apart conditionals in the form that Grappler and TensorFlow 1 have them."""
    graph = editor.graph
    dead_values, dead = _dead_values(order, taken)
    merges = [n for n in order if n.op == "Merge" and n not in dead and dead_values & {*n.inputs}]
    is_exposed = any(node.fed or graph.is_pinned(node) for node in (*dead, *taken, *merges))
    is_odd = any(node.op in ("ControlTrigger", "RefMerge") for node in order) or any(
        len({*merge.inputs} - dead_values) != 1 or merge.outputs[1].uses for merge in merges
    )
    if is_exposed or is_odd:
        return False
    # Inside another branch or a loop, a condition also says whether, and how often, a node runs.
    others = (n for n in order if n.op in _CONTROL_FLOW and n not in taken and n not in dead)
    conditional = reach(others, Node.readers)
    for merge in merges:
        (live,) = {*merge.inputs} - dead_values
        editor.pass_through(merge, merge.output, live)
    for switch in [switch for switch in taken if switch not in dead]:
        data, condition = switch.inputs
        is_nested = condition.node in conditional
        same = editor.pass_through(switch, taken[switch], data)
        editor.wait_for(same, *[condition.node] * (is_nested and data is not condition))
        if data is condition and not is_nested and not same.controls:
            for pivot in [n for n in same.data_readers() if n.op == "Identity" and not n.controls]:
                editor.release_waiters(pivot)
    editor.remove_all(dead)
    editor.prune([*graph.nodes.values()])
    return True


def fold(graph: Graph) -> int:
    """Returns how many conditionals it has replaced. The graph's shapes must be known."""
    if not any(node.op in (*_IFS, "Switch") for node in graph.nodes.values()):
        return 0
    editor, order = Editor(graph), graph.ordered()
    outcomes = _outcomes(order)
    switches = (node for node in order if node.op == "Switch" and node.inputs[1] in outcomes)
    taken = {node: node.outputs[outcomes[node.inputs[1]]] for node in switches}
    count = len({switch.inputs[1] for switch in taken})
    if taken and _remove_switches(editor, order, taken):
        return count
    decided = [
        (n, outcomes[n.inputs[0]]) for n in order if n.op in _IFS and n.inputs[0] in outcomes
    ]
    return sum(_inline_branch(editor, *each) for each in decided if each[0] in graph)
