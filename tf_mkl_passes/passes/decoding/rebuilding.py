"""Puts a While node with functions of its own in the place of each loop that has dense layers.

Grappler shows a loop lowered, without shapes and full of control edges. After this pass, the phases
see one form of it, whichever way it came.
"""

import functools

import tensorflow as tf

from ...analysis import generation, training
from ...graph import folding, ops
from ...graph.ir import Graph, Node
from ...graph.module import Module
from ...ops import KERNEL_OPS
from ...ops.decoding.beams import gather_of_rows
from ...ops.family import Run
from ...rewriting import loop_forms
from ...rewriting.builder import Builder
from ...rewriting.engine import Replacement
from ...rewriting.loop_forms import Loop
from ...rewriting.refusals import Refused, require
from ...targets.gates import is_compiled, on_cpu
from .. import conditionals
from ..simplify import custom_gradients, shape_arithmetic, tidy
from . import caches, opaque_ops
from .draft import Draft
from .reading import Reader

RULE = "decoding-loop"


def _is_wanted(loop: Loop) -> bool:
    """A recurrent layer's loop, which has lists, becomes one kernel instead."""
    names = {node.op for node in loop.body}
    has_lists = any(each.first.dtype == tf.variant for each in loop.variables)
    is_new = names.isdisjoint(KERNEL_OPS) and not any(map(training.is_backward, loop.body))
    return is_new and not has_lists and not names.isdisjoint(generation.DENSE_PRODUCTS)


def loops_in(graph: Graph) -> list[Node]:
    return [loop.anchor for loop in loop_forms.loops_of(graph) if _is_wanted(loop)]


def _simplify(run: Run) -> None:
    for each in (custom_gradients.mark, tidy.simplify, shape_arithmetic.apply, tidy.fold_sizes):
        each(run)


def apply(module: Module, run: Run) -> int:
    """Returns how many loops it has rebuilt. The graph's shapes must be known."""
    count = 0
    _simplify(run)
    for anchor in loops_in(run.graph):
        folding.mark_weights(run.graph)
        if loop := loop_forms.loop_at(anchor):
            count += bool(run.engine.attempt(RULE, anchor, _rebuild_or_report, module, run, loop))
    return count


def _rebuild_or_report(module: Module, run: Run, loop: Loop) -> bool:
    outside = run.engine.builder(loop.anchor)
    try:
        _rebuild(module, run, loop, Draft(outside))
    except Refused as refusal:
        run.report.declined_fusions.append(run.refusal(loop.anchor, RULE, refusal.reason))
        return False
    finally:
        run.engine.prune(outside.made)
    return True


def _rebuild(module: Module, run: Run, loop: Loop, draft: Draft) -> None:
    anchor = loop.anchor
    require(on_cpu(anchor) and not is_compiled(anchor.attrs), "it does not run on this CPU")
    require(loop.condition.dtype == tf.bool, "its condition is no truth value")
    reader = Reader(run.graph, loop, draft)
    reader.read()
    draft.infer_shapes()
    while conditionals.fold(draft.graph):
        draft.infer_shapes()
    require(draft.graph.sink.inputs[0].shape == (), "its condition may be no scalar")
    _simplify(Run(draft.graph, run.target))
    opaque_ops.set_apart(draft, module)
    _simplify(inside := Run(draft.graph, run.target))
    inside.engine.sweep([gather_of_rows])
    caches.separate(draft)
    if not run.target.config.exact_non_finite:
        caches.carry_in_float32(draft)
    build = functools.partial(_build, module, loop, draft, reader)
    loop_forms.replace(run.engine, RULE, loop, (), build, keeps_effects=True)
    generation.mark(run.graph, [node for node in run.graph.nodes.values() if node.rule == RULE])


def _build(module: Module, loop: Loop, draft: Draft, reader: Reader, b: Builder) -> Replacement:
    done = draft.finish(b, module)
    for handle, slot in reader.assigned.items():
        assert slot.last
        for earlier in (each for old in loop.nodes for each in old.controls):
            if earlier not in loop.nodes:
                draft.outside.wait_for(slot.first.node, earlier)
        attrs = ops.encode("AssignVariableOp", dtype=slot.first.dtype)
        write = b.node("AssignVariableOp", [handle, slot.last(b)], attrs)
        b.wait_for(write, done)
        done = write
    values = {}
    for variable in loop.variables:
        if (last := variable.last) and last.uses:
            own = reader.carried.get(last)
            result = own.last(b) if own and own.last else variable.first
            # Whatever follows the loop must still wait for all of it.
            values[last] = b.node("Identity", [result], ops.encode("Identity", T=last.dtype)).output
            b.wait_for(values[last].node, done)
    return Replacement(done, values)
