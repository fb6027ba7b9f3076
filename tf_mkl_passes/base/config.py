"""Settings, from a profile, a TOML file or code."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
import tomllib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from .errors import Error, nearest

PROFILES = ("default", "strict", "recommender")
INTEGERS = ("int8", "int4")
PRECISIONS = ("float32", "bfloat16", *INTEGERS)
_CHOICES = {
    "algorithm": ("auto", "direct", "winograd", "onednn"),
    "layout": ("nhwc", "channel_blocked"),
    "precision": PRECISIONS,
}
_LIST_VARIABLE = "TF_MKL_LAYOUT_PASS_GRAPH_REWRITE_LIST_"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """What may be rewritten, and how. docs/configuration.md describes each field."""

    ops: Sequence[str] = "all"
    add_ops: Sequence[str] = ()
    remove_ops: Sequence[str] = ()
    exact_non_finite: bool = False
    guard_empty: bool = False
    algorithm: str = "auto"
    layout: str = "nhwc"
    precision: str = "float32"
    max_error: float | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if name in _CHOICES:
                valid, wanted = value in _CHOICES[name], "one of " + ", ".join(_CHOICES[name])
            elif name == "max_error":
                is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
                valid = value is None or (is_number and 0 <= value < math.inf)
                wanted = "a relative error, such as 0.05"
            elif isinstance(field.default, bool):
                valid, wanted = isinstance(value, bool), "true or false"
            elif isinstance(value, list | tuple | set | frozenset):
                valid, wanted = all(isinstance(op, str) for op in value), "a list of op names"
                object.__setattr__(self, name, tuple(value))
            else:
                valid, wanted = (name, value) == ("ops", "all"), "a list of op names"
            if not valid:
                raise Error(f"{name} must be {wanted}, not {value!r}")

    @classmethod
    def load(cls, source: ConfigSource = None) -> Config:
        """The config that a profile name or a TOML path stands for."""
        if isinstance(source, Config):
            return source
        if source is None or source in PROFILES:
            profile = resources.files("tf_mkl_passes.configs") / f"{source or 'default'}.toml"
            return cls(**tomllib.loads(profile.read_text(encoding="utf-8")))
        if not isinstance(source, str | os.PathLike):
            raise Error(f"config must be a profile name, a path or a Config, not {source!r}")
        try:
            return cls._from_table(tomllib.loads(Path(source).read_text(encoding="utf-8-sig")))
        except FileNotFoundError:
            raise Error(
                f"config {os.fspath(source)!r} is neither a file nor a profile "
                f"({', '.join(PROFILES)}){nearest(os.fspath(source), PROFILES)}"
            ) from None
        except UnicodeDecodeError:
            raise Error(f"{source}: a config must be saved as UTF-8") from None
        except (OSError, tomllib.TOMLDecodeError, Error) as error:
            raise Error(f"{source}: {error}") from None

    @classmethod
    def _from_table(cls, table: dict[str, Any]) -> Config:
        keys = ["extends", *(field.name for field in dataclasses.fields(cls))]
        for key in table:
            if key not in keys:
                raise Error(f"unknown key {key!r}{nearest(key, keys, cutoff=0)}")
        base = table.pop("extends", "default")
        if base not in PROFILES:
            raise Error(f"extends must be one of {', '.join(PROFILES)}, not {base!r}")
        return dataclasses.replace(cls.load(base), **table)


ConfigSource = Config | str | os.PathLike[str] | None


class AllowList:
    """The config's op lists, adjusted by the environment."""

    def __init__(self, config: Config) -> None:
        def listed(suffix: str) -> list[str]:
            names = os.environ.get(_LIST_VARIABLE + suffix, "").split(",")
            return [name.strip() for name in names if name.strip()]

        self._all = config.ops == "all"
        self.added = {*(() if self._all else config.ops), *config.add_ops, *listed("ADD")}
        self.removed = {*config.remove_ops, *listed("REMOVE")}

    def __contains__(self, op: str) -> bool:
        return (self._all or op in self.added) and op not in self.removed
