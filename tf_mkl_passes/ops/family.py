"""What an op family declares, and what its passes get to work with."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from ..base.report import Layer, Refusal, Report, Rewrite
from ..graph.ir import Graph, Node, Shape
from ..rewriting.engine import Engine, Rule
from ..rewriting.refusals import Decline
from ..targets.gates import Gates
from ..targets.table import KERNEL_OPS, Row
from ..targets.target import Target


class Stage(enum.Enum):
    """The places in the pipeline at which a family's rules and passes can run."""

    WIDEN = "puts mixed precision back in float32"
    LOOPS = "handles whole loops, and the tables that they read"
    CANONICAL = "gives each computation one spelling"
    HOIST = "moves biases, strides and reshapes to where they can be fused"
    QUANTIZED = "takes the ops of a model that arrives quantized"
    KNOWN = "marks what depends only on weights and sizes"
    BLOCKS = "fuses patterns of many ops, such as norms, attention and lookups"
    MEMOS = "keeps the results of what has been marked"
    LAYERS = "fuses convolutions and dense layers with their epilogues"
    SINGLE_OPS = "gives a kernel to single ops"
    FUSIONS = "fuses views, reductions, gathers and products with the ops around them"
    FORMULAS = "fuses trees of element-wise ops"
    RENAMES = "moves what is left to kernels one for one"
    PRECISION = "chooses int8 or bfloat16 kernels"
    GROUPS = "joins neighbouring kernels"


class Run:
    """One graph on its way through the passes."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph, self.target, self.report = graph, target, Report(target.name)
        self.engine, self.gates = Engine(graph, KERNEL_OPS), Gates(target)
        self.was_bfloat16: set[str] = set()  # original nodes that now compute in float32
        self.layers: dict[Node, Layer] = {}
        self.slower: dict[Node, tuple[str, Decline]] = {}  # kernels that lack their fastest form
        self.input_shapes: dict[Node, tuple[Shape | None, ...]] = {}

    @property
    def narrows(self) -> bool:
        """Whether any layer is to run on the op library's int8 or bfloat16 kernels."""
        return self.target.narrows or bool(self.was_bfloat16 and self.target.has_bfloat16)

    def refusal(self, node: Node, rule: str, reason: Decline) -> Refusal:
        return Refusal(rule, node.name, node.op, reason.code, reason.text, self.graph.name)

    def rewrite(self, node: Node, rule: str) -> Rewrite:
        shapes = self.input_shapes.get(node, ())
        return Rewrite(rule, node.name, node.op, tuple(node.sources), self.graph.name, shapes)


Pass = Callable[[Run], None]
EXAMPLE_SHAPE = (3, 10, 9, 8)


def sweep(*rules: Rule) -> Pass:
    """A pass of rules that start at ops without a kernel, to which the gates do not apply."""
    return lambda run: run.engine.sweep(rules, target=run.target)


class Example(NamedTuple):
    """A function that must be rewritten to these kernels. The tests and `doctor` run each.

    It gets a batch of images of EXAMPLE_SHAPE, and a function from a shape to a random variable.
    """

    kernels: str
    function: Callable[[Any, Callable[..., Any]], Any]
    precision: str = "float32"


@dataclasses.dataclass(frozen=True)
class Family:
    """The rules, passes, rows for the manual and examples of some related ops.

    At each stage, the `rules` of all families share one sweep, and then their passes run.
    """

    title: str
    rows: Sequence[Row] = ()
    rules: Mapping[Stage, Sequence[Rule]] = dataclasses.field(default_factory=dict)
    # These run only on a target with the op library, and `native_passes` only on one without.
    passes: Mapping[Stage, Sequence[Pass]] = dataclasses.field(default_factory=dict)
    native_passes: Mapping[Stage, Sequence[Pass]] = dataclasses.field(default_factory=dict)
    examples: Sequence[Example] = ()


def conv(x: Any, weights: Callable[..., Any], size: int = 3) -> Any:
    """A convolution for the examples, which keeps the shape."""
    return tf.nn.conv2d(x, weights(size, size, 8, 8), 1, "SAME")
