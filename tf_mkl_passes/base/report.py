"""What the passes did to a graph, and what they left alone."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from .advice import ADVICE


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """`rule` made `node`, an `op`, out of the original nodes `sources`."""

    rule: str
    node: str
    op: str
    sources: tuple[str, ...]
    function: str = ""  # the library function that holds the node, if any
    # For an op of the op library: its data inputs' logical shapes, with None for what is unknown.
    input_shapes: tuple[tuple[int | None, ...] | None, ...] = ()


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why `rule` left `node`, an `op`, as it was."""

    rule: str
    node: str
    op: str
    code: str
    text: str
    function: str = ""

    @property
    def advice(self) -> str:
        return ADVICE[self.code]


@dataclasses.dataclass(frozen=True)
class Conversion:
    """A layout conversion, and the readers that made it necessary."""

    node: str
    op: str
    forced_by: tuple[str, ...]
    function: str = ""


@dataclasses.dataclass(frozen=True)
class Layer:
    """A kernel that runs in a lower precision, or that max_error has sent back to float32.

    With calibration, `error` is the relative L2 error of its narrow result for a float32 input,
    and `seconds_saved` is how much quicker that form was on the first sample.
    """

    node: str
    precision: str
    ranges: str = ""  # where those of its int8 input come from
    error: float | None = None
    seconds_saved: float | None = None
    function: str = ""


@dataclasses.dataclass(frozen=True)
class Program:
    """One op that runs these nodes, its steps, without going back to TensorFlow in between."""

    node: str
    steps: tuple[str, ...]
    function: str = ""


@dataclasses.dataclass
class Report:
    """What a rewrite did. Each candidate node is among a rewrite's sources, or has a refusal.

    `declined_fusions` are for nodes that were rewritten, but could not join a neighbour or use the
    fastest algorithm or the precision asked for. `error` is the largest that an output has on a
    calibration sample, and `outliers` numbers the samples left out of the ranges. `splits` are the
    stock nodes that lie between two kernels, and keep them in separate `programs`.
    """

    target: str
    ops_before: Counter[str] = dataclasses.field(default_factory=Counter)
    ops_after: Counter[str] = dataclasses.field(default_factory=Counter)
    rewrites: list[Rewrite] = dataclasses.field(default_factory=list)
    refusals: list[Refusal] = dataclasses.field(default_factory=list)
    declined_fusions: list[Refusal] = dataclasses.field(default_factory=list)
    conversions: list[Conversion] = dataclasses.field(default_factory=list)
    simplifications: Counter[str] = dataclasses.field(default_factory=Counter)
    layers: tuple[Layer, ...] = ()
    error: float | None = None
    outliers: tuple[int, ...] = ()
    programs: list[Program] = dataclasses.field(default_factory=list)
    splits: list[Refusal] = dataclasses.field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for JSON."""

        def plain(value: Any) -> Any:
            if isinstance(value, Counter):
                return dict(sorted(value.items()))
            if isinstance(value, list | tuple):
                return [v if isinstance(v, int) else dataclasses.asdict(v) for v in value]
            return value

        return {name: plain(value) for name, value in vars(self).items()}

    @property
    def outlier_note(self) -> str:
        numbers = ", ".join(map(str, self.outliers[:20])) + ", ..." * (len(self.outliers) > 20)
        return f"outliers, which are far larger than the other calibration samples: {numbers}"

    def __str__(self) -> str:
        lines = [
            f"target {self.target}: {self.ops_before.total()} nodes became {self.ops_after.total()}"
        ]
        made = Counter(entry.op for entry in [*self.rewrites, *self.conversions])  # type: ignore[attr-defined]
        lines += [f"  {count:5} {op}" for op, count in made.most_common()]
        refused = Counter((r.op, r.code, r.text) for r in self.refusals)
        lines += [
            f"  {count:5} {op} left stock ({code}): {text}"
            for (op, code, text), count in refused.most_common()
        ]
        if self.programs:
            steps = sum(len(program.steps) for program in self.programs)
            lines.append(f"{steps} nodes run as steps of {len(self.programs)} program(s)")
        splits = Counter((split.op, split.text) for split in self.splits)
        lines += [f"  {n:5} {op} splits a program: {text}" for (op, text), n in splits.items()]
        wide = Counter((r.code, r.text) for r in self.declined_fusions if r.rule == "precision")
        lines += [f"  {n:5} left float32 ({code}): {text}" for (code, text), n in wide.items()]
        if self.error is not None:
            lines.append(f"relative error on the calibration samples: {self.error:.3g} at most")
        if self.outliers:
            lines.append(self.outlier_note)
        lines += [
            f"  {x.precision:8} error {x.error:.4f}, saves {1e3 * x.seconds_saved:.3f} ms: {x.node}"
            for x in self.layers
            if x.error is not None and x.seconds_saved is not None
        ]
        return "\n".join(lines)


@dataclasses.dataclass(frozen=True)
class ExampleCall:
    """What it takes to time a decorated function, and each node of its graph."""

    feeds: Mapping[str, Any]  # the value for each placeholder
    fetches: Sequence[str]
    stock: Callable[[], object]
    rewritten: Callable[[], object]


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """A rewritten `GraphDef` and its report."""

    graph_def: Any
    report: Report
    _call: ExampleCall | None = None

    # The package sets this, since drawing needs parts that build on this one.
    _draw: ClassVar[Callable[[Result], str]]

    def _repr_html_(self) -> str:
        return Result._draw(self)

    def __repr__(self) -> str:
        return str(self.report)
