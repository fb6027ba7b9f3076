"""Runs an original and a rewritten model in separate processes, and compares their outputs."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

from ..base.errors import Error
from ..base.worker import Died, Raised, Worker
from ..graph.protos import RULE
from ..models.model_files import Model
from ..ops import KERNEL_OPS
from . import inputs, sensitivity
from .closeness import Gate
from .difference import Difference, difference, proves_nothing
from .divergence import Divergence, first_divergence
from .inputs import Case
from .runner import ONEDNN, STOCK, Runner


@dataclasses.dataclass(frozen=True)
class Settings:
    rtol: float | None
    atol: float
    timeout: float
    allow_unchanged: bool
    gate: Gate | None = None  # takes the place of the tolerances


@dataclasses.dataclass(frozen=True)
class Check:
    """One output on one set of inputs; or, with no `output`, something about the whole run."""

    signature: str
    inputs: str
    output: str = ""
    difference: Difference = dataclasses.field(default_factory=Difference)
    skipped: str | None = None
    error: bool = False  # the problem is a crash, an exception or a time-out

    @property
    def name(self) -> str:
        return " ".join(
            filter(None, [self.signature, self.output, self.inputs and f"on {self.inputs}"])
        )


@dataclasses.dataclass
class Comparison:
    checks: list[Check]
    rewritten_nodes: int
    divergence: Divergence | None = None

    @property
    def passed(self) -> bool:
        return not any(check.difference.problem for check in self.checks)

    @property
    def never_compared(self) -> list[str]:
        """The signatures and outputs that were skipped on every input."""
        places = {(c.signature, c.output): None for c in self.checks}
        done = {(c.signature, o) for c in self.checks if not c.skipped for o in (c.output, "")}
        return [" ".join(place).strip() for place in places if place not in done]

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, **dataclasses.asdict(self)}

    def to_junit(self) -> str:
        def text(content: object) -> str:  # XML cannot hold control characters, even escaped
            return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(content))

        suite = ElementTree.Element("testsuite", name="tf-mkl-passes compare")
        for check in self.checks:
            case = ElementTree.SubElement(
                suite, "testcase", classname="compare", name=text(check.name)
            )
            if check.skipped:
                ElementTree.SubElement(case, "skipped", message=text(check.skipped))
            elif problem := check.difference.problem:
                kind = "error" if check.error else "failure"
                failure = ElementTree.SubElement(case, kind, message=text(problem))
                failure.text = text(
                    self.divergence if check.output and self.divergence else problem
                )
            elif excuse := check.difference.excuse:
                ElementTree.SubElement(case, "system-out").text = text(excuse)
        counted = {
            "tests": "testcase",
            "failures": "failure",
            "errors": "error",
            "skipped": "skipped",
        }
        for name, tag in counted.items():
            suite.set(name, str(len(suite.findall(f".//{tag}"))))
        ElementTree.indent(suite)
        return ElementTree.tostring(suite, encoding="unicode", xml_declaration=True)


def compare(
    original: Model, rewritten: Model, cases: Sequence[Case], settings: Settings
) -> Comparison:
    """Runs both models on the cases and compares the outputs. Each must be on disk at its
    `path`."""
    result = Comparison([], sum(n.op in KERNEL_OPS or RULE in n.attr for n in rewritten.nodes()))
    mismatch = None
    for index, group in itertools.groupby(cases, lambda case: case[0].meta_graph):
        for case, check in _run(original, rewritten, index, list(group), settings):
            result.checks.append(check)
            if check.output and check.difference.problem:
                mismatch = mismatch or case
    if all(check.skipped for check in result.checks):
        reasons = (f"{check.name}: {check.skipped}".lstrip(": ") for check in result.checks)
        reason = next(reasons, "it has no outputs")
        raise Error(f"nothing to compare: {reason}; try --inputs, --unknown-size or --outputs")
    if mismatch and not settings.gate:  # or else they diverge at the first layer, by design
        tolerances = (settings.rtol, settings.atol)
        try:
            result.divergence = first_divergence(
                (original, rewritten), *mismatch, tolerances, settings.timeout
            )
        except Error as error:
            warnings.warn(f"cannot look for the first divergence: {error}", stacklevel=1)
    if not result.rewritten_nodes and not settings.allow_unchanged:
        problem = "nothing was rewritten; pass --allow-unchanged if that is fine"
        result.checks.append(Check("rewrite", "", difference=Difference(problem=problem)))
    return result


def _run(
    original: Model, rewritten: Model, meta_graph: int, cases: list[Case], settings: Settings
) -> Iterator[tuple[Case, Check]]:
    case, side = cases[0], "original"
    with Worker(STOCK, settings.timeout) as stock, Worker(ONEDNN, settings.timeout) as fast:
        try:
            try:
                # Without Grappler the graph computes what eager execution would.
                stock.create(Runner, original.path, meta_graph, False)
            except Raised as error:
                raise Error(str(error)) from None
            side = "rewritten"
            fast.create(Runner, rewritten.path, meta_graph, True, original.checkpoint)
            for case in cases:
                (signature, feeds), side = case, "original"
                where = signature.name, inputs.describe(feeds)
                try:
                    expected = stock.call("run", feeds, signature.outputs)
                except Raised as error:
                    yield case, Check(*where, skipped=f"the original model raises: {error}")
                    continue
                side = "rewritten"
                actual = fast.call("run", feeds, signature.outputs)
                side = "original"
                found = differences(original, stock, case, (expected, actual), settings)
                for name in signature.outputs:
                    void = None if found[name].problem else proves_nothing(expected[name])
                    yield case, Check(*where, name, found[name], void and f"the output is {void}")
        except (Died, Raised) as error:
            problem = f"the {side} model {'failed: ' * isinstance(error, Raised)}{error}"
            where = case[0].name, inputs.describe(case[1])
            yield case, Check(*where, difference=Difference(problem=problem), error=True)


def differences(
    original: Model,
    stock: Worker,
    case: Case,
    results: tuple[sensitivity.Outputs, sensitivity.Outputs],
    settings: Settings,
) -> dict[str, Difference]:
    """The verdict on each output. `stock` is running `original`, and gave the first result."""
    (signature, feeds), (expected, actual) = case, results
    if settings.gate:
        return {name: settings.gate.judge(expected[name], actual[name]) for name in expected}
    found = {n: difference(expected[n], actual[n], settings.rtol, settings.atol) for n in expected}
    if not (failed := [name for name in found if found[name].problem]):
        return found

    def run(given: inputs.Feeds) -> sensitivity.Outputs:
        return stock.call("run", given, signature.outputs)

    def variants() -> Iterator[sensitivity.Outputs]:
        with contextlib.suppress(Raised):
            yield from sensitivity.nudged_runs(run, feeds)
        # Stock TensorFlow's other kernels add up in another order.
        with Worker(ONEDNN, settings.timeout) as other, contextlib.suppress(Died, Raised):
            other.create(Runner, original.path, signature.meta_graph)
            yield other.call("run", feeds, signature.outputs)

    again, misses = run(feeds), {}
    is_default = settings.rtol is None and not settings.atol
    for name in failed:
        if difference(expected[name], again[name]).problem:
            note = f"{found[name].problem} (the original also differs from run to run)"
            found[name] = dataclasses.replace(found[name], problem=note)
        elif is_default and sensitivity.is_near_miss(found[name], expected[name]):
            misses[name] = found[name]
    return found | sensitivity.judge(misses, expected, variants()) if misses else found
