"""Rewrites a model as a command's options say, after a calibration if they ask for one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ..base.rule import load_rules
from .common import config_of

if TYPE_CHECKING:
    from ..base.report import Report
    from ..models.model_files import Model
    from ..targets.target import Target


def choose_target(options: Mapping[str, Any], *, is_gated: bool = False) -> Target:
    """A command that `is_gated` takes max_error as the limit of its own check too."""
    from ..calibration.trials import check_request
    from ..passes.custom.compiling import target_with

    config, samples = config_of(options), options["calibration_path"]
    if is_gated and not samples:
        config = dataclasses.replace(config, max_error=None)
    rules = load_rules(options["rules_path"]) if options["rules_path"] else ()
    target = target_with(options["target"], config, rules)
    check_request(target, samples)
    return target


def rewriter(
    model: Model, target: Target, options: Mapping[str, Any]
) -> Callable[..., tuple[Model, Report]]:
    """Calibrates once. The result takes the keyword arguments of `rewrite_model`."""
    from ..frontends import offline
    from ..verify import sample_files

    outputs, freeze = options["outputs"], options["freeze"]
    if path := options["calibration_path"]:
        cases = sample_files.cases(path, model, outputs, options.get("signature"))
        target = offline.calibrate(model, target, outputs, freeze, cases)
    return functools.partial(offline.rewrite_model, model, target, outputs, freeze)


def rewritten(
    model: Model, target: Target, options: Mapping[str, Any], **how: bool
) -> tuple[Model, Report]:
    return rewriter(model, target, options)(**how)
