"""Runs an original and a rewritten model in separate processes, and compares their outputs."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

from .._errors import Error
from ..frontends.model_files import Model
from . import inputs
from .difference import Difference, difference
from .divergence import Divergence, first_divergence
from .inputs import Case
from .runner import ONEDNN, STOCK, Runner
from .worker import Died, Raised, Worker


@dataclasses.dataclass(frozen=True)
class Settings:
    rtol: float | None
    atol: float
    timeout: float
    allow_unchanged: bool


@dataclasses.dataclass(frozen=True)
class Check:
    """One output on one set of inputs; or, with no `output`, something about the whole run."""

    signature: str
    inputs: str
    output: str = ""
    difference: Difference = dataclasses.field(default_factory=Difference)
    skipped: str | None = None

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
                failure = ElementTree.SubElement(case, "failure", message=text(problem))
                failure.text = text(self.divergence or problem)
        for name, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
            suite.set(name, str(len(suite.findall(f".//{tag}"))))
        ElementTree.indent(suite)
        return ElementTree.tostring(suite, encoding="unicode", xml_declaration=True)


def _failure(signature: str, shapes: str, problem: str) -> Check:
    return Check(signature, shapes, difference=Difference(problem=problem))


def compare(
    original: Model, rewritten: Model, cases: Sequence[Case], settings: Settings
) -> Comparison:
    """Both models must be on disk at their `path`."""
    result = Comparison([], sum(node.op.startswith("_Mkl") for node in rewritten.nodes()))
    mismatch = None
    for index, group in itertools.groupby(cases, lambda case: case[0].meta_graph):
        for case, check in _run(original, rewritten, index, list(group), settings):
            result.checks.append(check)
            if check.output and check.difference.problem:
                mismatch = mismatch or case
    if all(check.skipped for check in result.checks):
        reason = result.checks[0].skipped if result.checks else "it has no outputs"
        raise Error(f"nothing to compare: {reason}; try --inputs, --unknown-size or --outputs")
    if mismatch:
        tolerances = (settings.rtol, settings.atol)
        result.divergence = first_divergence(
            (original, rewritten), *mismatch, tolerances, settings.timeout
        )
    if not result.rewritten_nodes and not settings.allow_unchanged:
        problem = "nothing was rewritten; pass --allow-unchanged if that is fine"
        result.checks.append(_failure("rewrite", "", problem))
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
                side, again = "original", None
                for name in signature.outputs:
                    found = difference(expected[name], actual[name], settings.rtol, settings.atol)
                    if found.problem:
                        again = again or stock.call("run", feeds, signature.outputs)
                        if difference(expected[name], again[name]).problem:
                            note = f"{found.problem} (the original also differs from run to run)"
                            found = dataclasses.replace(found, problem=note)
                    yield case, Check(*where, name, found)
        except (Died, Raised) as error:
            problem = f"the {side} model {'failed: ' * isinstance(error, Raised)}{error}"
            yield case, _failure(case[0].name, inputs.describe(case[1]), problem)
