"""Makes an engine's rule of a user's.

TensorFlow code traces to other ops and constants for other shapes. So samples of each rank give
outlines that find the candidates, and each is matched again by a trace for its own inputs.
"""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import tensorflow as tf

from ...base.config import Config, ConfigSource
from ...base.errors import Error, first_line
from ...base.rule import Rule, RuleError
from ...graph import sizes
from ...graph.ir import Shape, Value
from ...rewriting import engine, patterns
from ...rewriting.builder import Builder
from ...rewriting.patterns import Match
from ...rewriting.refusals import Decline
from ...targets.target import Target
from . import applying, tracing
from .tracing import Spec, Trace, Untraceable

_MOST_INPUTS = 16
_SAMPLE_SIZE = 4
_SHAPES: list[Shape | None] = [None] + [
    (size,) * rank for size in (None, _SAMPLE_SIZE) for rank in range(1, 6)
]
_UNLIKE_RANKS = [(1, 2), (2, 3), (3, 2), (1, 4)]
_CHANGES_SHAPE = Decline("changes-shape", "broadcasting could give the two sides different shapes")


class Input(NamedTuple):
    """What `where` is told."""

    dtype: tf.DType
    shape: tf.TensorShape
    value: np.ndarray | None  # if the input is a constant


def target_with(
    name: str, config: ConfigSource, rules: Any, *, after_grappler: bool = False
) -> Target:
    """What a front end's arguments ask for. Raises for any fault that shows without a graph."""
    target = Target.named(name, Config.load(config))
    listed = [rules] if isinstance(rules, Rule) else rules or ()
    if not isinstance(listed, list | tuple) or not all(isinstance(r, Rule) for r in listed):
        raise Error(f"rules must be a list of Rule objects, not {rules!r}")
    compiled = tuple(_Compiled(rule, after_grappler).rule for rule in listed)
    return dataclasses.replace(target, rules=compiled)


class _Compiled:
    def __init__(self, source: Rule, after_grappler: bool) -> None:
        self._source, self._after_grappler = source, after_grappler
        self._trace = functools.lru_cache(256)(self._trace_or_problem)
        self._count = self._count_inputs()
        samples = self._samples()
        traces = [t for specs in samples for t in self._patterns(specs)]
        self._check_inputs(traces[0])
        outlines = {(*((n.op, len(n.inputs)) for n in t.nodes()),): t for t in traces}
        coarse = patterns.either(*(tracing.pattern_of(t, exact=False) for t in outlines.values()))

        def decide(found: Match, inputs: Sequence[Value]) -> engine.Result:
            return self._decide(found, inputs)

        self.rule = engine.Rule(source.name, coarse.then(self._exactly), decide, is_users=True)
        self._rehearse(samples)

    def _fail(self, problem: str) -> NoReturn:
        raise RuleError(f"rule {self._source.name!r}: {problem}")

    def _count_inputs(self) -> int:
        try:
            parameters = inspect.signature(self._source.pattern).parameters.values()
        except ValueError:
            self._fail("the pattern must be a Python function")
        named = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        count = sum(parameter.default is parameter.empty for parameter in named)
        if not 0 < count <= _MOST_INPUTS:
            self._fail(f"the pattern must take 1 to {_MOST_INPUTS} tensors, each as a parameter")
        return count

    @staticmethod
    def _trace_or_problem(
        function: Callable[..., Any], specs: tuple[Spec, ...], grappler: bool = False
    ) -> Trace | str:
        try:
            return tracing.trace(function, specs, grappler=grappler)
        except Untraceable as problem:
            return str(problem)

    def _patterns(self, specs: tuple[Spec, ...]) -> list[Trace]:
        pattern = self._source.pattern
        if not isinstance(plain := self._trace(pattern, specs, False), Trace):
            return []
        seen = [specs] * self._after_grappler
        if seen and not any(node.op in ("Shape", "Rank", "Size") for node in plain.nodes()):
            # Grappler does more where it knows a rank, which in a loop it may and we do not.
            seen.append(tuple((t, (None,) if shape is None else shape) for t, shape in specs))
        traces = (self._trace(pattern, each, True) for each in dict.fromkeys(seen))
        return [plain, *(traced for traced in traces if isinstance(traced, Trace))]

    def _samples(self) -> list[tuple[Spec, ...]]:
        """Inputs on which the pattern traces: floats if it takes them, else indices and masks."""
        count, pattern = self._count, self._source.pattern
        mixed = itertools.product((tf.float32, tf.int32, tf.bool), repeat=count)
        alike = [(dtype,) * count for dtype in (tf.float32, tf.float64, tf.float16, tf.int64)]
        for types in [*alike, *itertools.islice(mixed, 1, 81)]:
            tried = _SHAPES if types == alike[0] else [None, (_SAMPLE_SIZE,) * 2]
            if any(self._patterns(tuple((t, shape) for t in types)) for shape in tried):
                shapes = [*((shape,) * count for shape in _SHAPES), *_unlike_shapes(count)]
                samples = [tuple(zip(types, each, strict=True)) for each in shapes]
                return [specs for specs in samples if self._patterns(specs)]
        problem = self._trace(pattern, ((tf.float32, None),) * count, False)
        self._fail(f"the pattern cannot be traced: {problem}")

    def _check_inputs(self, traced: Trace) -> None:
        if traced.result in traced.inputs or traced.result.is_constant:
            self._fail("the pattern computes nothing from its inputs")
        if unused := [i for i, x in enumerate(traced.inputs) if x.node not in traced.nodes()]:
            self._fail(f"the pattern does not use its input {unused[0] + 1}")

    def _rehearse(self, samples: Sequence[tuple[Spec, ...]]) -> None:
        """Applies the rule to its own pattern, unless `where` may rule the samples out."""
        traces = (self._trace(self._source.replacement, specs, False) for specs in samples)
        usable = (s for s, traced in zip(samples, traces, strict=True) if isinstance(traced, Trace))
        if self._source.where is None:
            graph = tracing.trace(self._source.pattern, next(usable, samples[0])).graph
            applying.until_done(engine.Engine(graph), [self.rule])

    def _exactly(self, outline: Match) -> Iterator[Match]:
        names = [*map(tracing.input_name, range(self._count))]
        inputs = [outline.bound.get(name) for name in names]
        if not all(value and value.dtype for value in inputs) or outline.value is None:
            return
        start = Match({name: outline.bound[name] for name in [patterns.ANCHOR, *names]})
        for traced in self._patterns(_specs(inputs)):  # type: ignore[arg-type]
            for found in tracing.pattern_of(traced, exact=True).match(outline.value, start):
                yield found.bind(inputs=inputs)
                return

    def _decide(self, found: Match, inputs: Sequence[Value]) -> engine.Result:
        assert found.value is not None
        specs = _specs(inputs)
        if not self._is_wanted(inputs):
            return Decline("user-condition", "the rule's `where` is false here")
        new = self._trace(self._source.replacement, specs, False)
        if isinstance(new, str):
            self._fail(f"the replacement cannot be traced: {new}")
        if any(node.bodies for node in new.nodes()):
            self._fail("the replacement has a loop")
        if new.result.dtype != found.value.dtype:
            types = (dtype.name for dtype in (found.value.dtype, new.result.dtype) if dtype)
            self._fail("it changes the type from {} to {}".format(*types))
        if self._spreads(found, specs) or not all(map(self._keeps_shape, _instances(inputs))):
            return _CHANGES_SHAPE
        return functools.partial(_copy, new, inputs)

    def _is_wanted(self, inputs: Sequence[Value]) -> bool:
        def told(value: Value) -> Input:
            array = None if value.constant is None else value.constant.copy()
            return Input(value.dtype, tf.TensorShape(value.shape), array)

        try:
            return self._source.where is None or bool(self._source.where(*map(told, inputs)))
        except Exception as error:  # it is the user's code, and may raise anything
            self._fail(f"`where` raised {type(error).__name__}: {first_line(error)}")

    def _spreads(self, found: Match, specs: tuple[Spec, ...]) -> bool:
        """A constant of the pattern's own may widen a value; a longer form of one may not."""
        own = {n.array.shape for t in self._patterns(specs) for n in t.nodes() if n.op == "Const"}
        return tracing.widens(found, own)

    def _keeps_shape(self, specs: tuple[Spec, ...]) -> bool:
        old = self._trace(self._source.pattern, specs, False)
        if isinstance(old, str):
            return True  # no such call can succeed
        new = self._trace(self._source.replacement, specs, False)
        return isinstance(new, Trace) and new.result.shape == old.result.shape


def _unlike_shapes(count: int) -> Iterator[tuple[Shape, ...]]:
    """Yields input shapes in which each input in turn has another rank than the rest."""
    for odd, (own, others) in itertools.product(range(count * (count > 1)), _UNLIKE_RANKS):
        yield tuple((_SAMPLE_SIZE,) * (own if i == odd else others) for i in range(count))


def _specs(inputs: Sequence[Value]) -> tuple[Spec, ...]:
    return tuple((value.dtype.base_dtype, value.shape) for value in inputs)  # type: ignore[union-attr]


def _instances(inputs: Sequence[Value]) -> set[tuple[Spec, ...]]:
    """Shapes that the inputs may have at run time: each unknown size in turn is the only one that
    is 1, or the only one that is not. A size may also be another input's."""
    # A value of unknown rank stands for all of its sizes.
    shapes = [(value, value) if value.rank is None else sizes.of(value) for value in inputs]
    known = {_SAMPLE_SIZE + 1} | {n for shape in shapes for n in shape if isinstance(n, int) and n}
    unknown = {n for shape in shapes for n in shape if not isinstance(n, int)}

    def instance(chosen: object, own: int, others: int) -> Iterator[Spec]:
        for (dtype, declared), shape in zip(_specs(inputs), shapes, strict=True):
            given = tuple(
                n if isinstance(n, int) else own if n == chosen else others for n in shape
            )
            yield dtype, () if declared is None and given == (1, 1) else given

    return {
        tuple(instance(chosen, *pair))
        for chosen in unknown or [None]
        for size in known
        for pair in ((1, size), (size, 1), (size, size))
    }


def _copy(traced: Trace, inputs: Sequence[Value], b: Builder) -> Value:
    copies = dict(zip(traced.inputs, inputs, strict=True))
    for node in traced.nodes():
        if node.output.is_constant:
            copies[node.output] = b.constant(node.array)
        elif node.output not in copies:
            made = b.like(node, [copies[value] for value in node.inputs], node.output.shape).node
            for old, new in zip(node.outputs, made.outputs, strict=False):
                copies[old], new.shape = new, old.shape
    result = copies[traced.result]
    # The rule's name needs a node of its own to go on.
    is_own = result.node in b.made and not result.index and not result.is_constant
    return result if is_own else b.op("Identity", [result], result.shape)
