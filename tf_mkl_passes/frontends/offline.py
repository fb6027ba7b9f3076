"""Rewrites a model that was read from a file."""

import contextlib
import copy
import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf
from google.protobuf import empty_pb2, message, unknown_fields

from ..base.config import INTEGERS
from ..base.errors import Error
from ..base.report import Report
from ..calibration import samples, trials
from ..compile import Origin, compile_module
from ..graph import ops
from ..graph.ir import Node
from ..graph.module import Module
from ..graph.protos import all_nodes, shape_of, split_name, unread_nodes
from ..models import custom_gradients, hollowing, needs, saving, sessions
from ..models.checkpoints import VARIABLES, saved_variables
from ..models.model_files import PROTOBUF_LIMIT, Model
from ..models.signatures import Signature, components
from ..ops import KERNEL_OPS
from ..passes.schedule import sharing, unpacking
from ..passes.simplify.freeze import Freezing, pass_fewer_handles
from ..targets.target import Target
from .graph_def import module_of

# The passes add some constants of their own.
_ROOM = PROTOBUF_LIMIT * 9 // 10
# No kernel gains from a constant table, and TensorFlow copies one many times as it loads a graph.
_LARGEST_TABLE = 128 << 20
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")


def rewrite_model(
    model: Model,
    target: Target,
    outputs: Sequence[str] | None = None,
    freeze: bool = False,
    *,
    single_nodes: bool = False,
    hollow: bool = False,
) -> tuple[Model, Report]:
    """Returns a rewritten copy of the model, and the report.

    With `single_nodes`, the kernels are not grouped into programs, so that each can be timed.
    With `hollow`, frozen variables lose their values, as they always do in int8 and int4.
    """
    if model.kind == "GraphDef":
        if freeze and any(node.op in VARIABLES for node in model.proto.node):
            raise Error(
                f"{model.path} is a GraphDef, which holds no values to freeze its variables"
            )
        module = module_of(model.proto, outputs)
        graph_def, report = _compiled(module, target, Report(target.name), None, single_nodes, True)
        needs.put_note_in_graph(rewritten := Model(graph_def, model.path))
        return rewritten, report

    rewritten, report = Model(copy.deepcopy(model.proto), model.path), Report(target.name)
    room = _ROOM - model.proto.ByteSize() if freeze else 0
    for index, (old, new) in enumerate(zip(model.meta_graphs, rewritten.meta_graphs, strict=True)):
        served = [*(outputs or ()), *_served_names(old)]
        leaves = [] if outputs else [node.name for node in unread_nodes(old.graph_def)]
        feeds = [name for s in old.signature_def.values() for name in _tensor_names(s.inputs)]
        module = Module(old.graph_def, [*served, *feeds, *leaves, *_mentioned(old)], feeds)
        freezer = functools.partial(_freeze, model, index, module, served or leaves, room)
        # A SavedModel's object graph knows functions by name, and its loader renames them.
        renames = model.kind != "SavedModel"
        graph_def, _ = _compiled(
            module, target, report, freezer if freeze else None, single_nodes, renames
        )
        room -= graph_def.ByteSize() - old.graph_def.ByteSize() if freeze else 0
        if module.changed:
            new.graph_def.CopyFrom(graph_def)
            _declare_ops(new)
            custom_gradients.drop_broken(old, new)
    if model.kind == "MetaGraphDef":
        needs.put_note_in_graph(rewritten)
    # Float32 values that nothing reads would be four fifths of an int8 model.
    is_rounded = freeze and any(layer.precision in INTEGERS for layer in report.layers)
    is_whole = not any(refusal.rule == "freeze" for refusal in report.refusals)
    if (
        (is_rounded or (freeze and hollow))
        and is_whole
        and model.kind == "SavedModel"
        and model.checkpoint
    ):
        return _hollow(rewritten), report
    return rewritten, report


def _compiled(
    module: Module,
    target: Target,
    report: Report,
    freeze: Callable[[Report], None] | None,
    single_nodes: bool,
    renames: bool,
) -> tuple[Any, Report]:
    written = []

    def write(report: Report) -> None:
        sharing.store_once(module)
        written.append(module.to_graph_def(rename_functions=renames))

    compile_module(
        module,
        target,
        Origin.FILE,
        report,
        freeze=freeze,
        before_programs=write if single_nodes else None,
    )
    if not written:
        write(report)
    return written[0], report


def with_single_nodes(model: Model) -> Model:
    """A copy of a rewritten model whose programs are taken apart."""
    result = Model(copy.deepcopy(model.proto), model.path)
    for graph_def in result.graph_defs:
        module = Module(graph_def, [node.name for node in unread_nodes(graph_def)])
        module.changed |= {graph for graph in module.graphs() if unpacking.unpack(graph)}
        graph_def.CopyFrom(module.to_graph_def(rename_functions=False))
    return result


def _hollow(model: Model) -> Model:
    if not all(map(hollowing.can_be_hollow, model.meta_graphs)):
        return model
    for meta_graph in model.meta_graphs:
        hollowing.hollow_out(meta_graph)
    return dataclasses.replace(model, is_hollow=True)


def calibrate(
    model: Model,
    target: Target,
    outputs: Sequence[str] | None,
    freeze: bool,
    cases: Iterable[tuple[Signature, Mapping[str, Any]]],
) -> Target:
    """Returns the target calibrated on these cases, each a signature and its feeds."""
    called: list[Signature] = []  # by sample

    def feeds() -> Iterator[dict[str, Any]]:
        for signature, given in cases:
            called.append(signature)
            yield {**given}

    checked = samples.read(feeds())
    numbered = samples.Spool(enumerate(checked))

    @contextlib.contextmanager
    def start(trial: Target) -> Iterator[Callable[[Any], Any]]:
        with contextlib.ExitStack() as stack:
            path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "trial")
            made = rewrite_model(model, trial, outputs, freeze)[0]
            if made.kind == "SavedModel":
                saving.save_model(made, path)
                made = Model(made.proto, path)
            opened = {
                index: stack.enter_context(sessions.load(made, index))
                for index in {signature.meta_graph for signature in called}
            }

            def run(sample: tuple[int, Any]) -> Any:
                signature = called[sample[0]]
                return opened[signature.meta_graph].run([*signature.outputs.values()], sample[1])

            yield run

    return trials.calibrated(target, numbered, start)


def _tensor_names(infos: Any) -> list[str]:
    return [part.name for key in sorted(infos) for _, part in components(key, infos[key])]


def _served_names(meta_graph: Any) -> list[str]:
    """What runs when the model is loaded and called."""
    names = [
        n for _, s in sorted(meta_graph.signature_def.items()) for n in _tensor_names(s.outputs)
    ]
    for key in _INIT_COLLECTIONS:
        if key in meta_graph.collection_def:
            names += meta_graph.collection_def[key].node_list.value
    return names


def _strings(serialized: bytes, depth: int = 8) -> Iterator[str]:
    """Every string field in a message of unknown type."""
    yield serialized.decode(errors="replace")
    with contextlib.suppress(message.DecodeError):
        fields: Any = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(serialized))
        for field in fields:
            if isinstance(field.data, bytes) and depth:
                yield from _strings(field.data, depth - 1)


def _mentioned(meta_graph: Any) -> list[str]:
    """The nodes that savers, assets, variables and control flow contexts refer to by name."""
    parts = [meta_graph.saver_def, *meta_graph.asset_file_def, *meta_graph.collection_def.values()]
    named = {text for part in parts for text in _strings(part.SerializeToString())}
    nodes = {node.name for node in meta_graph.graph_def.node}
    return sorted(name for name in named if split_name(name)[0] in nodes)


def _declare_ops(meta_graph: Any) -> None:
    listed, nodes = meta_graph.meta_info_def.stripped_op_list.op, all_nodes(meta_graph.graph_def)
    missing = {node.op for node in nodes} - {op.name for op in listed} if listed else ()
    listed.extend(filter(None, map(ops.definition, sorted(missing))))


def _freeze(
    model: Model, index: int, module: Module, served: Sequence[str], room: int, report: Report
) -> None:
    """Adds up to `room` bytes of constants, the smallest first."""
    nodes = module.main.nodes
    handles = {node: node.name for node in nodes.values() if node.op in VARIABLES}
    for node in _asset_paths(model.meta_graphs[index], module):
        handles.pop(node, None)
    if not handles:
        return
    if model.checkpoint is None:
        raise Error(f"{model.path} has variables, but no checkpoint to freeze them from")
    roots = [nodes[split_name(name)[0]] for name in served]
    plan = Freezing(module, handles, roots, _entry_points(model.meta_graphs[index], module))

    def fitting(sizes: dict[str, int]) -> dict[str, int]:
        kept, left = {}, room
        for cost, name in sorted((size, name) for name, size in sizes.items()):
            if cost > left:
                plan.leave(name, "it would take the graph past the 2 GB limit of protobuf")
            elif cost > _LARGEST_TABLE and plan.is_table(name):
                plan.leave(name, "it is a large table, which as a constant only slows loading")
            else:
                kept[name], left = cost, left - cost
        return kept

    numeric = [str(name) for name in plan.candidates() if plan.dtype(name).is_numeric]
    values = {}
    if wanted := fitting({name: _declared_bytes(nodes[name]) for name in numeric}):
        with sessions.load(model, index, initialize=False) as session:
            values = sessions.read_variables(session, wanted)
        # Variables that only an initialiser sets are normal; a saver that sets none is not.
        if not values and not any(node.op in KERNEL_OPS for node in model.nodes()):
            raise Error(
                f"nothing can be frozen: the checkpoint of {model.path} has no value for "
                f"{min(wanted)} or any other variable that is read"
            )
    fitting({name: value.nbytes for name, value in values.items()})
    plan.apply(values, report)
    pass_fewer_handles(module)


def _asset_paths(meta_graph: Any, module: Module) -> Iterator[Node]:
    """TensorFlow keeps each asset's path in a variable of its own, which it sets on loading."""
    for asset in meta_graph.asset_file_def:
        if fed := module.main.nodes.get(split_name(asset.tensor_info.name)[0]):
            assigns = (node for node in fed.readers() if node.op == "AssignVariableOp")
            yield from (node.inputs[0].node for node in assigns)


def _declared_bytes(variable: Node) -> int:
    """0 if only the value can tell."""
    shape = shape_of(variable.attrs["shape"].shape) if "shape" in variable.attrs else None
    return (tf.TensorShape(shape).num_elements() or 0) * variable.attr("dtype").size


def _entry_points(meta_graph: Any, module: Module) -> dict[str, list[str | None]]:
    """The functions that tf.saved_model.load exposes, and the variable that each argument is."""
    exposed = {
        name: list(function.bound_inputs)
        for name, function in sorted(meta_graph.object_graph_def.concrete_functions.items())
        if name in module.functions
    }
    variables = saved_variables(meta_graph)
    return {
        name: [
            *(None for _ in module.functions[name].arguments[len(bound) :]),
            *map(variables.get, bound),
        ]
        for name, bound in exposed.items()
    }
