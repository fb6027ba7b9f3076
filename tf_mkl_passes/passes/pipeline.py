"""The phases that each graph goes through, and the invariant that holds after each."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

import tensorflow as tf

from ..base.report import Refusal, Report
from ..graph import shapes, verifier
from ..graph.ir import Graph, Node
from ..graph.protos import split_name
from ..ops import FAMILIES, programs
from ..ops.family import Pass, Run, Stage
from ..ops.memos.lowering import STOCK_OPS
from ..targets.gates import on_cpu
from ..targets.table import KERNEL_OPS, LAYOUT_OPS, LIBRARY_OPS, LOOP_KERNELS, RETIRED_OPS
from ..targets.target import Target
from . import channels_last, reporting
from .custom import applying
from .layout import conversions, empties, frames
from .schedule import grouping, loops, stock_steps
from .simplify import custom_gradients, delays, duplicates, maxima, shape_arithmetic, tidy


@dataclasses.dataclass(frozen=True)
class Phase:
    """`broken` says what is wrong with a node that does not keep the phase's invariant."""

    name: str
    passes: Sequence[Pass]
    broken: Callable[[Run, Node], str | None]

    def apply(self, run: Run) -> None:
        for each in self.passes:
            each(run)
        verifier.verify(run.graph, self.name, functools.partial(self.broken, run))


def _families(*stages: Stage) -> Pass:
    """Runs what the op families declare for these stages."""
    rules = [rule for stage in stages for each in FAMILIES for rule in each.rules.get(stage, ())]

    def apply(run: Run) -> None:
        run.engine.sweep(rules, run.gates, target=run.target)
        for stage, family in itertools.product(stages, FAMILIES):
            passes = family.passes if run.target.has_library else family.native_passes
            for each in passes.get(stage, ()):
                each(run)

    return apply


def _single_ops_before_formulas(run: Run) -> None:
    """A formula would hide the activations and pools that have better kernels of their own."""
    if run.target.fuses_formulas:
        _families(Stage.SINGLE_OPS)(run)


def _is_new_kernel(node: Node) -> bool:
    return node.op in KERNEL_OPS and node.proto is None


def _early_kernel(run: Run, node: Node) -> str | None:
    is_early = _is_new_kernel(node) and node.op not in (*LOOP_KERNELS, STOCK_OPS)
    return "only a whole loop may have become a kernel yet" if is_early else None


def _unexplained_kernel(run: Run, node: Node) -> str | None:
    return "no rule is recorded for it" if _is_new_kernel(node) and not node.rule else None


def _misplaced_kernel(run: Run, node: Node) -> str | None:
    can_run = run.target.has_library or node.op not in LIBRARY_OPS
    is_wrong = _is_new_kernel(node) and not (
        can_run and on_cpu(node) and node.op not in RETIRED_OPS
    )
    return "the target cannot run it there" if is_wrong else None


def _narrowed_training(run: Run, node: Node) -> str | None:
    is_narrow = node.attr("input_type", "float32") != "float32" or node.rule == "bfloat16"
    is_asked = node.attr("keras_epsilon") or node.attr("Ta") == tf.int8  # the model came so
    is_asked = is_asked or not run.was_bfloat16.isdisjoint(node.sources)
    is_wrong = _is_new_kernel(node) and node.in_training and is_narrow and not is_asked
    return "a gradient flows through it, but it was narrowed" if is_wrong else None


def _mismatched_group(run: Run, node: Node) -> str | None:
    """A kernel needs all that its members read, and one output for each of its layers."""
    if node.op in LAYOUT_OPS:  # these get their metadata inputs only in the next phase
        return None
    results = node.attr("layers") and node.attr("results", node.attr("layers"))
    if _is_new_kernel(node) and results not in (None, len(node.outputs)):
        return "it does not have one output for each of its layers"
    return verifier.signature_problem(node)


def _unloadable_program(run: Run, node: Node) -> str | None:
    """Each step of a program must read only the steps and inputs that come before it."""
    attrs = node.attrs if _is_new_kernel(node) else None
    for graph_def in (
        programs.stored_graphs(tf.compat.v1.NodeDef(op=node.op, attr=attrs)) if attrs else ()
    ):
        earlier = set[str]()
        for step in graph_def.node:
            if late := {split_name(name)[0] for name in step.input} - earlier:
                return f"its step {step.name} comes before its input {min(late)}"
            earlier.add(step.name)
    return verifier.signature_problem(node)


def _escaped_layout(run: Run, node: Node) -> str | None:
    return verifier.signature_problem(node) or conversions.escape(node)


PHASES = [
    Phase(
        "canonicalize",
        [
            custom_gradients.mark,
            tidy.simplify,
            applying.apply,
            delays.drop,
            _families(Stage.WIDEN),
            tidy.simplify_after_widening,
            shape_arithmetic.apply,
            tidy.fold_sizes,
            _families(Stage.LOOPS),
            delays.drop,
            channels_last.apply,
            _families(Stage.CANONICAL),
            _families(Stage.HOIST),
            tidy.join_transposes,
            shape_arithmetic.apply,
            duplicates.merge,
            duplicates.merge_in_decoders,
            tidy.separate_unary_runs,
            reporting.count_simplifications,
        ],
        _early_kernel,
    ),
    Phase(
        "fuse",
        [
            *map(_families, (Stage.QUANTIZED, Stage.KNOWN, Stage.BLOCKS)),
            duplicates.merge_in_decoders,
            *map(_families, (Stage.MEMOS, Stage.LAYERS)),
        ],
        _unexplained_kernel,
    ),
    Phase(
        "lower",
        [
            _single_ops_before_formulas,
            _families(Stage.FUSIONS),
            _families(Stage.FORMULAS),
            _families(Stage.SINGLE_OPS, Stage.RENAMES),
        ],
        _misplaced_kernel,
    ),
    Phase("choose precision", [_families(Stage.PRECISION)], _narrowed_training),
    Phase("group", [_families(Stage.GROUPS)], _mismatched_group),
    Phase(
        "lay out",
        [
            maxima.apply,
            reporting.note_shapes,
            empties.apply,
            conversions.apply,
            frames.apply,
            custom_gradients.refuse_lost,
            reporting.record,
        ],
        _escaped_layout,
    ),
]
# This one runs once all the graphs of a module have been through the others, callees first.
SCHEDULE = Phase(
    "schedule",
    [
        loops.apply,
        stock_steps.enclose,
        stock_steps.write_last,
        grouping.apply,
        reporting.record_failures,
    ],
    _unloadable_program,
)


def infer_shapes(graph: Graph, *, afresh: bool = False) -> list[Refusal]:
    problem = shapes.infer(graph, afresh=afresh)
    return [Refusal("shapes", "", "", "no-shapes", problem, graph.name)] if problem else []


def rewrite(graph: Graph, target: Target, phases: Sequence[Phase] = PHASES) -> Report:
    """Rewrites the graph in place. Its shapes, and the marks of `analysis/`, must be known."""
    run = Run(graph, target)
    for phase in phases:
        phase.apply(run)
    return run.report
