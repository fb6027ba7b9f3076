"""The check behind `testing` and the pytest fixture."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ..base.config import ConfigSource
from ..base.report import Report
from ..base.rule import Rule
from ..frontends import decorator
from .difference import difference


def assert_same_outputs(
    fn: Callable[..., Any],
    *inputs: Any,
    rtol: float | None = None,
    atol: float = 0.0,
    allow_unchanged: bool = False,
    target: str = "auto",
    freeze: bool = False,
    config: ConfigSource = None,
    rules: Sequence[Rule] = (),
) -> Report:
    """Calls `fn` on stock ops, then rewritten, and raises AssertionError if the results differ.

    `fn` may be an `mkl.function`; otherwise the last four arguments say how to rewrite it.
    Both calls start from the same variable values. Floats may differ by `atol` plus `rtol` (1e-4
    for float32) times the largest stock magnitude.
    """
    __tracebackhide__ = True
    if isinstance(fn, decorator.Function):
        rewritten, stock = fn, fn.python_function
    else:
        rewritten, stock = decorator.function(fn, target, freeze, config, rules), fn
    concrete = rewritten.get_concrete_function(*inputs)
    before = [(variable, variable.read_value()) for variable in concrete.variables]
    expected = tf.function(stock, input_signature=rewritten.input_signature)(*inputs)
    for variable, value in before:
        variable.assign(value)
    actual = rewritten(*inputs)

    tf.nest.assert_same_structure(expected, actual, expand_composites=True)
    flat = (tf.nest.flatten(result, expand_composites=True) for result in (expected, actual))
    problems = [
        f"output {index}: {problem}"
        for index, (stock_value, value) in enumerate(zip(*flat, strict=True))
        if (problem := difference(stock_value, value, rtol, atol).problem)
    ]
    report = rewritten.explain(*inputs).report
    if not report.rewrites and not allow_unchanged:
        problems.append("nothing was rewritten; pass allow_unchanged=True if that is fine")
    if problems:
        raise AssertionError("\n".join([*problems, str(report)]))
    return report
