"""What is left stock and why, the slowest first."""

import dataclasses
from collections.abc import Sequence

from ..base.report import Refusal
from ..graph.families import CALLS
from ..ops import FUSED_OPS, KERNEL_OPS
from ..rewriting.refusals import Decline
from ..targets.gates import JIT_COMPILE
from ..verify.profile import NodeTime, endings

_NO_RULE = Decline("no-rule", "no rule takes this op")
_NO_FUSION = Decline(
    "unsupported",
    "a fusion takes it only on float32 tensors at inference, and only where that gains",
)
_LEAST_SHARE = 0.01  # of the time, for an op that no rule looked at to be listed


@dataclasses.dataclass
class Group:
    op: str
    code: str
    text: str
    nodes: list[Refusal | str] = dataclasses.field(default_factory=list)
    seconds: float | None = None


def ranked(refusals: Sequence[Refusal], times: Sequence[NodeTime]) -> list[Group]:
    groups: dict[tuple[str, str, str], Group] = {}

    def group(op: str, reason: Refusal | Decline) -> Group:
        key = op, reason.code, reason.text
        return groups.setdefault(key, Group(*key))

    for refusal in refusals:
        group(refusal.op, refusal).nodes.append(refusal)
    by_name = {refusal.node: refusal for refusal in refusals}
    for entry in [entry for entry in times if entry.op not in KERNEL_OPS]:
        # Grappler may have fused the node, but it keeps the name.
        if known := next((by_name[name] for name in endings(entry.node) if name in by_name), None):
            found = group(known.op, known)
        else:
            found = group(
                entry.op,
                JIT_COMPILE
                if entry.op in CALLS
                else _NO_FUSION
                if entry.op in FUSED_OPS
                else _NO_RULE,
            )
            found.nodes.append(entry.node)
        found.seconds = (found.seconds or 0) + entry.seconds
    least = _LEAST_SHARE * sum(entry.seconds for entry in times)
    unasked = (_NO_RULE.text, _NO_FUSION.text)
    shown = [g for g in groups.values() if g.text not in unasked or (g.seconds or 0) > least]
    return sorted(shown, key=lambda g: (-(g.seconds or 0), g.code, g.text, g.op))
