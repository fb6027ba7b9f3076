"""`function`: tf.function, with each trace rewritten."""

import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ..base.config import ConfigSource
from ..base.errors import CalibrationError, FallbackWarning, first_line
from ..base.report import ExampleCall, Refusal, Report, Result
from ..base.rule import Rule, RuleError
from ..calibration import samples
from ..calibration.sampled_calls import SampledCalls
from ..calibration.trials import check_request
from ..compile import Origin, compile_module, count_ops
from ..graph import ops, sizes
from ..graph.families import RESHAPES
from ..graph.ir import Graph, Node
from ..graph.module import Module
from ..models.model_files import PROTOBUF_LIMIT
from ..ops import LIBRARY_OPS
from ..passes.custom.compiling import target_with
from ..passes.simplify.freeze import Freezing
from ..rewriting.editor import Editor
from ..targets.programs import READ_VARIABLES
from ..targets.target import Target
from ..tf_private import functions, tracing
from ..tf_private.direct_calls import flat_inputs
from . import captured, devices
from .eager_body import EagerBody
from .logs import log_compiled

# Larger constants are captured instead: TensorFlow keeps several copies of a function's body.
_LARGEST_EMBEDDED_BYTES = 16 << 10
_FREE = ("Const", "Identity", "Fill", *RESHAPES)
_CONTROL_FLOW = ("Switch", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")


class Function(tracing.TracingFunction):
    def explain(self, *args: Any, **kwargs: Any) -> Result:
        """The rewritten graph for these arguments, and the report on it."""
        concrete = self.get_concrete_function(*args, **kwargs)
        result = concrete.mkl_explain()
        return dataclasses.replace(
            result, _call=_call_of(self, concrete, result.graph_def, args, kwargs)
        )


def _call_of(
    owner: Function, concrete: Any, graph_def: Any, args: Any, kwargs: Any
) -> ExampleCall | None:
    """What it takes to time the graph, unless the arguments are only specs."""
    if any(isinstance(each, tf.TypeSpec) for each in tf.nest.flatten((args, kwargs))):
        return None
    if (given := flat_inputs(owner, concrete, args, kwargs)) is None:
        return None  # input_signature lets explain() do without arguments
    variables = {id(variable.handle): variable for variable in concrete.variables}
    values = [variables.get(id(tensor), tensor) for tensor in [*given, *concrete.captured_inputs]]
    open_inputs = {f"{node.name}:0" for node in graph_def.node if node.op == "Placeholder"}
    feeds = {
        t.name: v for t, v in zip(concrete.inputs, values, strict=False) if t.name in open_inputs
    }
    if not all(hasattr(value, "numpy") for value in feeds.values()):
        return None
    stock = tracing.stock_function(owner)
    calls = (functools.partial(each, *args, **kwargs) for each in (stock, owner))
    return ExampleCall(feeds, [tensor.name for tensor in concrete.outputs], *calls)


def function(
    fn: Callable[..., Any] | None = None,
    target: str = "auto",
    freeze: bool = False,
    config: ConfigSource = None,
    rules: Sequence[Rule] = (),
    calibration: Iterable[Any] | None = None,
    **tf_function_arguments: Any,
) -> Any:
    """Works as tf.function does, and runs the traced graph on this package's kernels.

    Variables stay live unless `freeze` is set, which takes one snapshot at the first trace.
    `calibration` has tuples of arguments, for a config with a lower precision.
    """
    chosen = target_with(target, config, rules)
    check_request(chosen, calibration)
    sampled = None if calibration is None else SampledCalls(samples.read(calibration))

    def decorate(inner: Callable[..., Any]) -> Function:
        on_trace = functools.partial(
            _rewrite_trace, chosen, freeze, sampled, captured.FixedWeights()
        )
        return Function.adopt(tf.function(inner, **tf_function_arguments), on_trace)

    return decorate if fn is None else decorate(fn)


def _rewrite_trace(
    target: Target,
    freeze: bool,
    sampled: SampledCalls | None,
    fixed: captured.FixedWeights,
    owner: Any,
    concrete: Any,
) -> None:
    stock = concrete.graph
    fixed.used_by(owner)
    try:
        if sampled and not functions.is_compiled(concrete):
            target = sampled.calibrated(
                owner, concrete, target, lambda *trial: _Trace(fixed, *trial).rewrite(freeze)
            )
        trace = _Trace(fixed, concrete, target)
        if body := trace.rewrite(freeze):
            functions.replace_body(concrete, body)
        shown, weights, report = trace.shown, trace.weights, trace.report
    except (RuleError, CalibrationError):
        raise
    except Exception as error:  # the user's function is fine, and must go on working
        shown, weights, text = None, {}, f"{type(error).__name__}: {first_line(error)}"
        report = Report(target.name, refusals=[Refusal("function", stock.name, "", "failed", text)])
        warnings.warn(
            f"{stock.name} runs on stock TensorFlow: {text}", FallbackWarning, stacklevel=2
        )
    concrete.mkl_explain = lambda: Result(
        _embedded(shown, weights) if shown else stock.as_graph_def(), report
    )


def _embedded(shown: Any, weights: Mapping[str, Any]) -> Any:
    """A copy of the graph with its captured weights as constants, so that it stands alone."""
    graph_def = tf.compat.v1.GraphDef()
    graph_def.CopyFrom(shown)
    for node in graph_def.node:
        if node.name in weights:
            node.op = "Const"
            del node.attr["shape"]
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(weights[node.name].numpy()))
    return graph_def


class _Trace:
    """The rewrite of one concrete function."""

    def __init__(self, fixed: captured.FixedWeights, concrete: Any, target: Target) -> None:
        self.fixed, self.concrete, self.target = fixed, concrete, target
        self.constants, self.report = captured.Constants(), Report(target.name)
        self.shown: Any = None  # the rewritten graph as single nodes, for `explain`
        self.weights: dict[str, Any] = {}  # the tensors that new placeholders capture
        self._frozen: dict[str, Any] = {}  # the value of each frozen variable, by its placeholder
        self._dropped: list[str] = []  # those of these placeholders that nothing reads any more

    def rewrite(self, freeze: bool) -> functions.Body | None:
        """Returns None if the function is best left as it is."""
        graph, report = self.concrete.graph, self.report
        fetches = [t.name for t in graph.outputs] + [f"^{op.name}" for op in graph.control_outputs]
        feeds = [tensor.name for tensor in graph.inputs]  # a small capture is a Const
        module = Module(graph.as_graph_def(add_shapes=True), fetches, feeds)

        def make_constants(report: Report) -> None:
            self._inline_captured_constants(module)
            if freeze:
                self._freeze(module)

        def show(report: Report) -> None:
            if report.rewrites or self._frozen or "fold-empty-product" in report.simplifications:
                handles = [module.main.nodes[name] for name in self._frozen]
                self._dropped = [node.name for node in Editor(module.main).remove_unread(handles)]
                report.ops_after = count_ops(module.graphs())
                self._capture_large_constants(module.main)
                self.shown = module.to_graph_def(rename_functions=True)

        origin = Origin.XLA_TRACE if functions.is_compiled(self.concrete) else Origin.TRACE
        if origin is Origin.XLA_TRACE:
            log_compiled(graph.name)
        compile_module(
            module, self.target, origin, report, freeze=make_constants, before_programs=show
        )
        if self.shown is None:
            report.ops_after, report.simplifications = report.ops_before, Counter()
            return None
        self._capture_large_constants(module.main)  # those that have come out of loops
        graph_def = module.to_graph_def(rename_functions=True)
        placed = {
            n.device for each in module.graphs() for n in each.nodes.values() if n.op in LIBRARY_OPS
        }
        return functions.Body(
            graph_def,
            [node.name for node in module.main.sink.controls],
            module.new_names,
            self.weights,
            self._frozen,
            self._dropped,
            EagerBody if suits_one_thread(module, report) else None,
            functools.partial(devices.reaches_stock_worker, placed),
        )

    def _inline_captured_constants(self, module: Module) -> None:
        """A tensor that its owner can still change is no constant, and stays an argument."""
        for tensor, placeholder in functions.captures(self.concrete):
            if tensor.dtype not in captured.NUMBERS or tf.is_symbolic_tensor(tensor):
                continue
            if not captured.is_borrowed(tensor):
                self.fixed.capture(tensor)
                node, editor = module.main.nodes[placeholder.op.name], Editor(module.main)
                editor.reroute(
                    node.output.uses, editor.builder(node).constant(self.constants.array(tensor))
                )

    def _freeze(self, module: Module) -> None:
        handles = {inner.op.name: outer for outer, inner in functions.captures(self.concrete)}
        handles = {name: outer for name, outer in handles.items() if outer.dtype == tf.resource}

        def value_of(name: Any, dtype: tf.DType) -> np.ndarray | None:
            if tf.is_symbolic_tensor(handles[name]) or not dtype.is_numeric:
                return None
            with tf.init_scope():
                if (value := self.fixed.frozen(handles[name], dtype)) is None:
                    return None
                self._frozen[name] = value
                return self.constants.array(value)

        nodes = {module.main.nodes[name]: name for name in handles}
        plan = Freezing(module, nodes, [module.main.sink])
        sizes = {id(v.handle): v.shape.num_elements() or 0 for v in self.concrete.graph.variables}
        for name in map(str, plan.candidates()):
            size = sizes.get(id(handles[name]), 0) * plan.dtype(name).size
            if size >= PROTOBUF_LIMIT and plan.is_table(name):
                plan.leave(name, "it is a table that no graph can hold, and is read in place")
        plan.apply(
            {name: value_of(name, plan.dtype(name)) for name in plan.candidates()}, self.report
        )

    def _capture_large_constants(self, graph: Graph) -> None:
        editor, holders = (
            Editor(graph),
            {id(t): graph.nodes[name] for name, t in self.weights.items() if name in graph.nodes},
        )
        for node in [node for node in graph.nodes.values() if node.op == "Const"]:
            is_free = node.output.dtype in captured.NUMBERS and not (node.fed or node.controls)
            if not is_free or (array := node.array).nbytes <= _LARGEST_EMBEDDED_BYTES:
                continue
            with tf.init_scope(), tf.device("/CPU:0"):
                if not tf.executing_eagerly():
                    break
                tensor = self.constants.tensor(array)
            if (holder := holders.setdefault(id(tensor), node)) is not node:
                editor.reroute(node.output.uses, holder.output)  # a graph captures a tensor once
                editor.prune([node])
                continue
            self.weights[node.name] = tensor
            node.op = "Placeholder"
            shape = ops.AttrValue(shape=tf.TensorShape(array.shape).as_proto())
            node.attrs = {"dtype": node.attrs["dtype"], "shape": shape}


def _counts(node: Node) -> bool:
    """Whether it only works out sizes, or gives nothing."""
    return not node.outputs or sizes.contents(node.output) is not None


def suits_one_thread(module: Module, report: Report) -> bool:
    """Whether the graph can run node by node on one thread, with nothing lost by that.

    That executor has no control flow, references or second device, and would run stock
    branches one after another.
    """
    nodes = module.main.nodes.values()
    for node in nodes:
        may_wait = ops.has_effects(node.op) and node.outputs and node.op not in LIBRARY_OPS
        has_references = any(v.dtype and v.dtype != v.dtype.base_dtype for v in node.outputs)
        if (
            may_wait
            or has_references
            or node.op in _CONTROL_FLOW
            or node.device
            or any(module.callees(node))
        ):
            return False
    computing = [n for n in nodes if not (n.is_weight or n.fed or n.op in _FREE or _counts(n))]
    stock = sum(node.op not in LIBRARY_OPS and node.op != READ_VARIABLES for node in computing)
    return (
        sum(rewrite.op in LIBRARY_OPS for rewrite in report.rewrites) > stock
        and len(tf.config.list_logical_devices()) == 1
    )
