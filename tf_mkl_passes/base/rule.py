"""A user's own rewrite."""

import dataclasses
import runpy
from collections.abc import Callable
from typing import Any

from .errors import Error, first_line


class RuleError(Error):
    """The fault is in a user's rule, so no front end falls back to the stock graph."""


@dataclasses.dataclass(frozen=True)
class Rule:
    """Where a graph computes `pattern(*inputs)`, it computes `replacement(*inputs)` instead.

    Both are TensorFlow code that takes tensors and returns one. `where` gets, for each input, an
    object with `dtype`, `shape` and `value`, and says whether to replace. See docs/rules.md.
    """

    name: str
    pattern: Callable[..., Any]
    replacement: Callable[..., Any]
    where: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise RuleError(f"a rule's name must be a string that is not empty, not {self.name!r}")
        for part in ("pattern", "replacement", *["where"] * (self.where is not None)):
            if not callable(given := getattr(self, part)):
                raise RuleError(f"rule {self.name!r}: {part} must be a function, not {given!r}")


def load_rules(path: str) -> list[Rule]:
    """Runs a Python file, and returns the rules at its top level."""
    try:
        names = runpy.run_path(path)
    except (Exception, SystemExit) as error:  # it is the user's program, and may raise anything
        raise Error(f"cannot run {path}: {type(error).__name__}: {first_line(error)}") from None
    items = [each if isinstance(each, list | tuple) else [each] for each in names.values()]
    rules = {id(rule): rule for each in items for rule in each if isinstance(rule, Rule)}
    if not rules:
        raise Error(f"{path} has no Rule at its top level")
    return list(rules.values())
