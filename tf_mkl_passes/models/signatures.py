"""What a model takes and gives."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from ..base.errors import Error, nearest
from ..graph import ops
from ..graph.ir import Shape
from ..graph.protos import shape_of, split_name, unread_nodes
from ..graph.walks import reach
from .model_files import Model

_NOT_CALLABLE = ("__saved_model_init_op", "__saved_model_train_op")
_PLUMBING = ("Const", "Identity", "ReadVariableOp", *ops.PLACEHOLDERS)
_DEQUEUES = [f"QueueDequeue{how}{v}" for how in ("", "Many", "UpTo") for v in ("", "V2")]
_SOURCES = (
    *_DEQUEUES,
    *(f"IteratorGetNext{how}" for how in ("", "Sync", "AsOptional")),
    *(f"ReaderRead{how}{v}" for how in ("", "UpTo") for v in ("", "V2")),
    *"MultiDeviceIteratorGetNextFromShard DatasetToSingleElement ReadFile RecordInput".split(),
    *"Unstage PyFunc PyFuncStateless EagerPyFunc".split(),
)


@dataclasses.dataclass(frozen=True)
class Input:
    tensor: str
    dtype: tf.DType
    shape: Shape | None
    optional: bool = False
    likely_shape: Shape | None = None  # where `shape` says nothing
    piped: bool = False  # its default comes from an input pipeline


@dataclasses.dataclass(frozen=True)
class Signature:
    name: str
    meta_graph: int
    inputs: dict[str, Input]
    outputs: dict[str, str]  # tensor names
    graph_def: Any = dataclasses.field(default=None, repr=False)  # if it was not declared

    def needed(self, fed: Collection[str]) -> dict[str, Input]:
        """The inputs that the outputs still depend on when those named in `fed` are fed."""
        if self.graph_def is None:
            return self.inputs
        names = {node.name for node in ancestors(self.graph_def, self.outputs.values(), fed)}
        return {key: wanted for key, wanted in self.inputs.items() if key in names}

    def check_pipeline(self, fed: Collection[str]) -> None:
        """Refuses outputs that would wait for a pipeline although `fed` stands in for it."""
        nodes = ancestors(self.graph_def, self.outputs.values(), fed) if self.graph_def else []
        piped = [key for key, wanted in self.inputs.items() if wanted.piped and key in fed]
        sources = [node for node in nodes if _is_source(node) and node.name not in fed]
        stuck = [
            node.name
            for node in sources
            if node.op in _DEQUEUES or (piped and node.op in ops.PLACEHOLDERS)
        ]
        if stuck:
            example = _last_float(nodes, piped, {node.name for node in sources})
            raise Error(
                f"{', '.join(self.outputs)} cannot run without the input pipeline at {stuck[0]!r}; "
                f"name a tensor that can, as with --outputs {example or 'NAME'}:0"
            )


def _last_float(nodes: Sequence[Any], inputs: Collection[str], sources: set[str]) -> str | None:
    """The last node that computes floats from `inputs` without any of `sources`."""
    clean, tainted, last = set(inputs), set(sources), None
    for node in (node for node in nodes if node.name not in inputs):
        read = {split_name(name)[0] for name in node.input}
        if read & tainted:
            tainted.add(node.name)
        elif read & clean:
            clean.add(node.name)
            types = [dtype for dtype, _ in ops.outputs(node.op, node.attr, node.name)]
            last = node.name if types and types[0] and types[0].is_floating else last
    return last


def components(key: str, info: Any) -> Iterator[tuple[str, Any]]:
    """The dense `TensorInfo`s that make up a signature's dense, sparse or composite one."""
    if info.HasField("coo_sparse"):
        for part in ("indices", "values", "dense_shape"):
            name = getattr(info.coo_sparse, f"{part}_tensor_name")
            dense = type(info)(name=name, dtype=info.dtype if part == "values" else "DT_INT64")
            dense.tensor_shape.unknown_rank = True
            yield f"{key}.{part}", dense
    elif info.HasField("composite_tensor"):
        for index, part in enumerate(info.composite_tensor.components):
            yield from components(f"{key}.{index}", part)
    else:
        yield key, info


def signatures(model: Model, outputs: Sequence[str] | None = None) -> list[Signature]:
    """The declared ones; or if there are none, or `outputs` is given, one from the graph."""
    declared = [
        _declared(name, index, definition)
        for index, meta_graph in enumerate(model.meta_graphs)
        for name, definition in sorted(meta_graph.signature_def.items())
        if name not in _NOT_CALLABLE
    ]
    if declared and not outputs:
        return declared
    graph_def = model.graph_defs[0]
    return [_from_graph(graph_def, outputs or _inferred_outputs(graph_def))]


def _declared(name: str, meta_graph: int, definition: Any) -> Signature:
    def dense(infos: Any) -> dict[str, Any]:
        return dict(part for key in sorted(infos) for part in components(key, infos[key]))

    inputs = {
        key: Input(info.name, tf.as_dtype(info.dtype).base_dtype, shape_of(info.tensor_shape))
        for key, info in dense(definition.inputs).items()
    }
    outputs = {key: info.name for key, info in dense(definition.outputs).items()}
    return Signature(name, meta_graph, inputs, outputs)


def ancestors(graph_def: Any, tensors: Iterable[str], fed: Collection[str] = ()) -> list[Any]:
    """The `NodeDef`s that these tensors need, in the graph's order, up to the nodes in `fed`."""
    nodes = {node.name: node for node in graph_def.node}

    def node_of(tensor: str) -> str:
        if (name := split_name(tensor)[0]) not in nodes:
            raise Error(f"the graph has no tensor {tensor!r}{nearest(name, nodes)}")
        return name

    found = reach(map(node_of, tensors), lambda n: () if n in fed else map(node_of, nodes[n].input))
    return [node for node in graph_def.node if node.name in found]


def _inferred_outputs(graph_def: Any) -> list[str]:
    """What nothing reads, less initialisers, savers and leftovers that depend on no input."""
    names = []
    for node in unread_nodes(graph_def):
        known = ops.definition(node.op)
        if known is None or (known.output_arg and not any(a.is_ref for a in known.output_arg)):
            names.append(node.name)
    piped = _piped(graph_def)
    computed: list[str] = []
    apart: list[str] = []
    for name in names if len(names) <= 256 else ():
        nodes = ancestors(graph_def, [name], piped)
        needed = {node.op for node in nodes}
        if needed & set(ops.PLACEHOLDERS) and needed - set(_PLUMBING) and "SaveV2" not in needed:
            # Such as a loss, which takes its labels straight from the pipeline.
            (apart if piped and any(map(_is_source, nodes)) else computed).append(name)
    return [f"{name}:0" for name in computed or apart or names]


def _is_source(node: Any) -> bool:
    """Whether the node brings records into the graph."""
    if node.op in ops.PLACEHOLDERS:
        return "dtype" in node.attr and node.attr["dtype"].type == tf.string and not node.input
    return node.op in _SOURCES


def _piped(graph_def: Any) -> set[str]:
    """The placeholders that people feed in place of the input pipeline behind them."""
    return {
        node.name
        for node in graph_def.node
        if node.op == "PlaceholderWithDefault"
        and any(map(_is_source, ancestors(graph_def, node.input)))
    }


def _shape_for_readers(graph_def: Any, name: str) -> Shape | None:
    """A shape that suits an input which declares none, judged by the constants that it meets."""
    nodes = {node.name: node for node in graph_def.node}
    for reader in graph_def.node:
        if len(reader.input) < 2 or split_name(reader.input[0]) != (name, 0):
            continue
        other = nodes.get(split_name(reader.input[1])[0])
        while other is not None and other.op == "Identity":
            other = nodes.get(split_name(other.input[0])[0])
        if other is not None and (reader.op, other.op) == ("Reshape", "Pack"):
            parts = [nodes.get(split_name(part)[0]) for part in other.input]
            known = [p.attr["value"].tensor if p and p.op == "Const" else None for p in parts]
            found = [-1 if part is None else int(tf.make_ndarray(part)) for part in known]
            return tuple(None if n < 0 else n for n in found)
        if other is None or other.op != "Const":
            continue
        tensor = other.attr["value"].tensor
        sizes = shape_of(tensor.tensor_shape) or ()
        if reader.op == "Reshape":
            return tuple(None if n < 0 else n for n in tf.make_ndarray(tensor).ravel().tolist())
        if reader.op == "MatMul" and len(sizes) == 2:
            return None, sizes["transpose_b" in reader.attr and reader.attr["transpose_b"].b]
        if reader.op == "Conv2D" and len(sizes) == 4:
            return None, None, None, sizes[2]
    return None


def _from_graph(graph_def: Any, outputs: Sequence[str]) -> Signature:
    inputs, piped = {}, _piped(graph_def)
    for node in ancestors(graph_def, outputs):
        if node.op in ops.PLACEHOLDERS:
            shape = shape_of(node.attr["shape"].shape) if "shape" in node.attr else None
            dtype, optional = tf.as_dtype(node.attr["dtype"].type), bool(node.input)
            guess = None if shape else _shape_for_readers(graph_def, node.name)
            inputs[node.name] = Input(
                f"{node.name}:0", dtype, shape, optional, guess, node.name in piped
            )
    return Signature(
        "", 0, inputs, {name: name if ":" in name else f"{name}:0" for name in outputs}, graph_def
    )
