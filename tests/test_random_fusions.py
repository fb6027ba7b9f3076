"""Random fusions against stock TensorFlow. `make fuzz` runs many more."""

from collections import Counter

import numpy as np
import pytest
from fusion_ops import OPS, random_chain
from helpers import scheduled
from reference import run_here, run_reference
from test_random_graphs import COUNT, refuses_alike, seeds

from tf_mkl_passes.verify.difference import difference

pytestmark = pytest.mark.blocked


def requests(feeds, random):
    """The usual request, one with a NaN or an Inf, and one with an input of another size."""
    yield feeds
    name = random.choice([name for name, array in feeds.items() if array.dtype == np.float32])
    if (spoilt := feeds[name].copy()).size:
        spoilt.flat[random.integers(spoilt.size)] = random.choice([np.nan, np.inf, -np.inf])
        yield feeds | {name: spoilt}
    if (array := feeds[name := random.choice([*feeds])]).ndim:
        axis = random.integers(array.ndim)
        kept = range(min(array.shape[axis], random.choice([0, 1, max(array.shape[axis] - 1, 0)])))
        yield feeds | {name: np.take(array, np.array(kept, int), axis)}


def problem_with(stock, actual):
    if isinstance(stock, str):
        return None if refuses_alike(stock, actual) else f"stock raises {stock[-200:]}"
    if isinstance(actual, str):
        return actual
    # A result that cancels to nearly nothing keeps the rounding of what went in.
    noise = 4e-6 * max(np.abs(t[np.isfinite(t)]).max(initial=0) for t in stock)
    return difference(stock[-1], actual[0], atol=noise).problem


def compare_with_stock(seeds, trains):
    seen, failures = Counter(), []
    for seed in seeds:
        if not (chain := random_chain(seed, trains)):
            continue
        graph_def, names, feeds, used = chain
        result = scheduled(graph_def, names[-1:])
        seen.update([*used, *result.ops])
        cases = [*requests(feeds, np.random.default_rng(seed))]
        # Each request comes twice, since the second finds the plan of the first.
        answers = run_here(result.graph_def, names[-1:], cases * 2, False)
        for stock, actual in zip(run_reference(graph_def, names, cases) * 2, answers, strict=True):
            seen["refused" if isinstance(stock, str) else "compared"] += 1
            if problem := problem_with(stock, actual):
                failures.append(f"seed {seed}, {used}: {' '.join(problem.split())}")
    assert not failures, "\n".join(dict.fromkeys(failures))
    return seen


@seeds(COUNT // 2)
def test_random_gradients_of_fusions(seeds):
    seen = compare_with_stock(seeds, trains=True)
    assert seen["compared"] > 3 * len(seeds)
    assert seen["_MklFusion"] > len(seeds) / 2
    assert all(seen[name] for name in ("_MklDropoutMask", "_MklSoftmaxLoss", "refused"))


def test_a_shape_that_comes_back_through_a_copied_step_makes_no_cycle():
    assert compare_with_stock([1680], trains=True)["_MklFusion"]


@seeds(COUNT)
def test_random_fusions(seeds):
    seen = compare_with_stock(seeds, trains=False)
    assert seen["compared"] > 3 * len(seeds)
    assert seen["_MklFusion"] > len(seeds) / 2
    assert all(seen[name] for name in (*OPS, "_MklFusedAttention", "refused"))
