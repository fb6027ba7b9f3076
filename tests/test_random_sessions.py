"""Random models that a session trains under `enable()`, fetching other nodes at each step.

Grappler rewrites the graph again for each set of fetches, while the session keeps one kernel for
each stateful node's name.
"""

from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from conftest import REACHES_VARIABLES
from helpers import assert_same, v1
from random_layers import SmoothGrower
from test_random_graphs import COUNT, seeds

import tf_mkl_passes as mkl

pytestmark = pytest.mark.blocked

SHAPE = (4, 5, 4, 64)


def training_graph(random):
    """The graph, its training step, its variables, and values that a program might log."""
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, SHAPE, "x")
        grower = SmoothGrower(random, x, None, live=True)
        y = x
        for _ in range(random.integers(1, 3)):
            y = grower.pick(grower.affine, grower.layer_norm, grower.rms_norm, grower.residual)(y)
            y = tf.tanh(y @ grower.weights(64, 64))
        loss, variables = tf.reduce_mean(y * y), v1.trainable_variables()
        gradients, logged, writes = tf.gradients(loss, variables), [loss], []
        for variable, gradient in zip(variables, gradients, strict=True):
            with tf.control_dependencies([loss, *gradients]):
                change = gradient + 0.01 * variable
                scaled = grower.pick(tf.identity, tf.tanh)(change) * 0.1
                writes.append(variable.assign_sub(scaled, read_value=False))
                logged += [tf.norm(change), scaled]
        return graph, writes, variables, logged


def trained(seed):
    random = np.random.default_rng(seed)
    graph, writes, variables, logged = training_graph(random)
    with v1.Session(graph=graph) as session:
        session.run([variable.initializer for variable in variables])
        results = []
        for share in random.permutation([0, 0.3, 0.7]):
            fetches = [value for value in logged if random.random() < share]
            feeds = {"x:0": random.standard_normal(SHAPE, "f")}
            results.append(session.run([writes, fetches], feeds)[1])
        return results, session.run(variables)


@seeds(COUNT // 40)
def test_sessions_with_changing_fetches(seeds, grappler):
    seen = Counter()
    for seed in seeds:
        mkl.disable()
        expected, reports = trained(seed), grappler()
        try:
            assert_same(expected, trained(seed))
        except AssertionError as error:
            pytest.fail(f"seed {seed}: {error}")
        while reports:
            seen.update(reports.pop().ops_after)
    assert seen["_MklUpdates" if REACHES_VARIABLES else "_MklFormula"]
