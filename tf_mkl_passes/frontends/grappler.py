"""`enable` and `disable`: the passes as a Grappler optimizer."""

import hashlib
import logging
import os
import threading
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ..base import versions
from ..base.config import ConfigSource
from ..base.errors import Error
from ..base.rule import Rule
from ..calibration.trials import check_request
from ..compile import Origin, compile_module
from ..graph import ops, protos
from ..graph.families import UNARY_RUN
from ..graph.ir import Graph
from ..graph.module import Module
from ..ops import HEAVY_OPS, KERNEL_OPS
from ..passes.custom.compiling import target_with
from ..passes.inlining import KERAS_XLA_WRAPPERS
from ..rewriting.editor import Editor
from ..targets.programs import READ_VARIABLES
from ..targets.target import Target
from ..tf_private import tracing
from . import devices
from .grappler_hook import Hook, Kind
from .logs import log_compiled, unchanged_log

_log = logging.getLogger("tf_mkl_passes")
_REASONS = {
    Kind.NOT_TO_RUN: "it is being converted or frozen, not prepared to run",
    Kind.NOTHING_TO_GAIN: "it has no stock convolution, product, pool, resize, batch norm, "
    "softmax or quantized op",
}
_hook: Hook | None = None
_lock = threading.Lock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def enable(target: str = "auto", config: ConfigSource = None, rules: Sequence[Rule] = ()) -> None:
    """Rewrites each graph that TensorFlow prepares to run on a CPU from now on."""
    global _hook
    chosen = target_with(target, config, rules, after_grappler=True)
    check_request(chosen, None)
    if problem := versions.problem("enable"):
        raise Error(f"cannot hook into Grappler: {problem}")
    with _lock:
        _hook = _hook or Hook()
        tracing.watch_calls(_hook.count_rewrites, _note_compiled)
        optimizer = _Optimizer(chosen)
        _hook.look_for(optimizer.worthwhile)
        _hook.use(optimizer)


def disable() -> None:
    """Undoes `enable`. A function that has already run keeps its rewritten graph."""
    with _lock:
        if _hook:
            _hook.use(None)


def _note_compiled(name: str) -> None:
    if _hook and _hook.is_in_use and name not in KERAS_XLA_WRAPPERS:
        log_compiled(name)


class _Optimizer:
    """Leaves the function library alone: Grappler inlines a function or brings it separately."""

    def __init__(self, target: Target) -> None:
        self._target = target
        # Most graphs that Grappler sees have none of these.
        self.worthwhile = HEAVY_OPS.union(*({*r.ops, UNARY_RUN} for r in target.rules))
        # Grappler brings a graph twice. These are the kept nodes of the last one, and its outcome.
        self._first_round: tuple[frozenset[str], str] | None = None

    def __call__(
        self, kind: Kind, content: bytes, keep: Sequence[str], fetches: Sequence[str]
    ) -> bytes:
        kept = frozenset(keep)
        outcome = _REASONS.get(kind) or self._rewrite(content, keep, fetches)
        reason = outcome if isinstance(outcome, str) else ""
        is_second = bool(reason) and self._first_round in ((kept, ""), (kept, reason))
        self._first_round = None if is_second else (kept, reason)
        if reason:
            level, names = logging.DEBUG if is_second else logging.INFO, sorted(fetches or keep)
            name = ", ".join(names[:2]) + ", ..." * (len(names) > 2) or "no output"
            unchanged_log.log(level, "the graph of %s is left unchanged: %s", name, reason)
        return outcome if isinstance(outcome, bytes) else b""

    def _rewrite(self, content: bytes, keep: Sequence[str], fetches: Sequence[str]) -> bytes | str:
        """The new graph, or why there is none."""
        graph_def = tf.compat.v1.GraphDef.FromString(content)
        places = {node.device for node in graph_def.node if node.op in self.worthwhile}
        if not all(devices.is_placed(place) for place in places):
            return "it has no devices yet, and is seen again if it is called"
        remote = devices.remote({node.device for node in graph_def.node})
        if places <= remote:
            return f"it runs in another process, which may lack the kernels: {min(places)}"
        devices.mark_remote(graph_def.node, remote)
        module = _read(graph_def, keep, fetches)
        report = compile_module(module, self._target, Origin.GRAPPLER)
        if module.functions:  # a loop has not become a program, and Grappler takes no new function
            module = _read(graph_def, keep, fetches)
            report = compile_module(module, self._target, Origin.GRAPPLER, rebuilds_loops=False)
        if not report.rewrites:
            causes = {f"{each.op} ({each.code}): {each.text}" for each in report.refusals}
            return "; ".join(["no op could be rewritten", *sorted(causes)])
        _name_stateful_nodes_by_content(graph := module.main)
        result = tf.compat.v1.GraphDef(library=graph_def.library, versions=graph_def.versions)
        protos.write_graph(graph, result.node)
        devices.unmark_remote(result.node)
        _log.info("%s", report)
        return result.SerializeToString()


def _name_stateful_nodes_by_content(graph: Graph) -> None:
    """A session keeps one kernel for each stateful node's name, across all sets of fetches. Each
    set is rewritten on its own, so a name that we give has to stand for one kernel only."""
    for node in [node for node in graph.nodes.values() if node.proto is None]:
        if ops.definition(node.op).is_stateful:
            content = tf.compat.v1.NodeDef(op=node.op, attr=node.attrs).SerializeToString(
                deterministic=True
            )
            Editor(graph).rename(node, f"{node.name}/{hashlib.sha256(content).hexdigest()[:16]}")


def _read(graph_def: Any, keep: Sequence[str], fetches: Sequence[str]) -> Module:
    for node in graph_def.node:
        # An optimizer that changes a node in place may leave its recorded shapes stale.
        is_call = next(ops.called_functions(node.attr), None) is not None
        if not (node.op in ("_Arg", READ_VARIABLES) or node.op in KERNEL_OPS or is_call):
            node.attr.pop(protos.SHAPES, None)
    names = {node.name for node in graph_def.node}
    module = Module(graph_def, [f"^{name}" for name in sorted(names & {*keep})], has_bodies=False)
    graph = module.main
    if any(node.op in ("_Arg", "_Retval") for node in graph_def.node):
        graph.is_function = True
        return module
    # A session may fetch any output of a node that it keeps, and does not say which it feeds.
    fetched = {protos.split_name(name)[0] for name in fetches}
    for node in list(graph.sink.controls):
        node.fed |= node.name not in fetched or any(value.uses for value in node.outputs)
        Editor(graph).append_inputs(graph.sink, node.outputs)
    return module
