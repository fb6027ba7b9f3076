"""What can be seen only in a fresh process: loading, threads, memory and instruction sets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import python

NETWORK = """
import tf_mkl_passes as mkl
import tensorflow as tf
from helpers import *
a, b = conv(16, 32), conv(32, 16, 1)
def network(x):
    return tf.nn.max_pool2d(b(tf.nn.relu(a(x))) + x, 2, 2, "SAME")
def resident_mb():
    return int(open("/proc/self/statm").read().split()[1]) / 256
"""


def test_help_does_not_import_tensorflow():
    script = """
        import sys
        from tf_mkl_passes.cli import main
        for command in [[], *([name] for name in main.commands)]:
            main([*command, "--help"], standalone_mode=False)
        assert "tensorflow" not in sys.modules
    """
    assert "rewrite" in python(script)


@pytest.mark.blocked
def test_importing_the_package_first_still_registers_the_ops():
    script = """
        import tf_mkl_passes
        import tensorflow as tf
        print(tf.Graph().op_def_for_type("_MklBlockedConv").name)
        print(tf_mkl_passes.kernels.loader.op_library().onednn_version)
    """
    assert python(script).split() == ["_MklBlockedConv", "3.2.0"]


@pytest.mark.blocked
def test_without_the_op_library_auto_warns_once_and_blocked_is_an_error():
    script = """
import pytest
with pytest.warns(mkl.FallbackWarning, match="TF_MKL_LIBDNNL") as warned:
    results = [check(network, data(1, 6, 6, 16)) for _ in range(2)]
assert sum(w.category is mkl.FallbackWarning for w in warned) == 1
assert results[0].report.target == "native" and results[0].report.rewrites
with pytest.raises(mkl.Error, match="not available: TF_MKL_LIBDNNL"):
    mkl.function(network, "blocked")
from tf_mkl_passes.verify.health import findings
print(dict(findings())["blocked target"])
"""
    assert "not a file" in python(NETWORK + script, TF_MKL_LIBDNNL="/no/such/libdnnl.so.3")


@pytest.mark.parametrize(
    ("setting", "workers"),
    [
        ("tf.config.threading.set_intra_op_parallelism_threads(1)", 0),
        ("tf.config.threading.set_intra_op_parallelism_threads(4)", 3),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", 0),
    ],
)
@pytest.mark.blocked
def test_one_team_of_the_size_that_tensorflow_was_given(setting, workers):
    script = f"""
import glob, os
{setting}
names = lambda: [open(f).read().strip() for f in glob.glob("/proc/self/task/*/comm")]
x = data(2, 40, 40, 16)
check(network, x)
before = len(names())
assert check(network, x, config=CHANNEL_BLOCKED).ops["_MklBlockedConv"] == 2
assert len(names()) == before, "oneDNN started threads of its own"
print(names().count("tf_mkl_worker"))
"""
    assert int(python(NETWORK + script)) == workers


@pytest.mark.parametrize(
    "environment",
    [
        {"ONEDNN_MAX_CPU_ISA": "SSE41", "TF_NUM_INTRAOP_THREADS": "1"},
        {"TF_NUM_INTRAOP_THREADS": "4"},
    ],
    ids=["SSE 4.1 on one thread", "four threads"],
)
@pytest.mark.blocked
@pytest.mark.slow
def test_the_kernels_elsewhere(environment):
    files = ["fusion", "cheap_ops", "edge_values", "transformers", "restructuring", "gradients"]
    files += ["fusions"]
    paths = [Path(__file__).with_name(f"test_{name}.py") for name in files]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-k", "not native", *paths]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


@pytest.mark.parametrize("config", ["None", "CHANNEL_BLOCKED"])
@pytest.mark.blocked
@pytest.mark.slow
def test_memory_levels_off_over_many_sizes(config):
    script = f"""
import random
fast = mkl.function(network, config={config}, input_signature=[tf.TensorSpec((1, None, None, 16))])
sizes = [(h, w) for h in range(8, 48) for w in range(8, 58)]
random.Random(0).shuffle(sizes)
for i, size in enumerate(sizes):
    fast(tf.ones((1, *size, 16)))
    if i in (999, 1999):
        print(resident_mb())
"""
    halfway, end = map(float, python(NETWORK + script).split())
    assert end - halfway < 20


@pytest.mark.slow
def test_memory_levels_off_over_many_functions():
    script = """
import gc
w, x = tf.Variable(weights(512, 512)), data(2, 512)
inner = tf.function(lambda x: tf.nn.relu(x @ w))
for i in range(200):
    mkl.function(lambda x: inner(x) @ (w * 2), freeze=True, autograph=False)(x)
    if i % 20 == 19:
        gc.collect()
    if i in (99, 199):
        print(resident_mb())
"""
    halfway, end = map(float, python(NETWORK + script).split())
    assert end - halfway < 30  # each cycle that leaked would keep several megabytes
