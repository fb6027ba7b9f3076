import html
import json
import os
import re
import shutil
import subprocess

import pytest
import tensorflow as tf
from cli_helpers import cli, frozen_graph, write_saved_model
from helpers import data, graph_of, image, python, weights

import tf_mkl_passes as mkl

pytestmark = pytest.mark.slow

HOSTILE = """</title><script>document.title='ran'</script><img src=x onerror="alert(1)">[red]'&"""

# Reports, from inside the browser, what the page turned into.
PROBE = """
<iframe id=f src="page.html" width=1400 height=900></iframe><pre id=out></pre><script>
f.onload = () => {
  const page = f.contentDocument, boxes = [...page.querySelectorAll("#graph g")];
  const frames = boxes.map(g => g.querySelector("rect").getBoundingClientRect());
  const meet = (a, b) =>
    a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  out.textContent = JSON.stringify({
    elements: page.querySelectorAll("script, img, link, [src], [href]").length,
    kinds: boxes.map(g => g.getAttribute("class")),
    tooltips: boxes.map(g => g.querySelector("title").textContent),
    overlaps: frames.filter((a, i) => frames.slice(0, i).some(b => meet(a, b))).length,
    clipped: boxes.filter((g, i) => g.children[2].getBBox().width > frames[i].width).length,
    patterns: page.querySelectorAll("#patterns svg").length,
  });
};
</script>"""


def in_browser(folder):
    browser = shutil.which("chromium")
    if browser is None and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    (folder / "probe.html").write_text(PROBE)
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    command = [browser, *flags.split(), *["--no-sandbox"] * (os.geteuid() == 0)]
    command += [f"--user-data-dir={folder / 'profile'}", (folder / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search('<pre id="out">(.*)</pre>', dom, re.DOTALL)[1]))


@pytest.mark.blocked
def test_the_page_shows_markup_in_names_as_text(tmp_path):
    graph_def = frozen_graph()
    for node in graph_def.node:
        node.name = HOSTILE if node.name == "second" else node.name
        node.input[:] = [HOSTILE if name == "second" else name for name in node.input]
    graph_def.node.add(name="t", op="Transpose", input=["y", "order"]).attr["T"].type = 1
    order = graph_def.node.add(name="order", op="Const")
    order.attr["value"].tensor.CopyFrom(tf.make_tensor_proto([0, 2, 1, 3]))
    order.attr["dtype"].type = tf.int32.as_datatype_enum
    graph_def.node[0].attr["shape"].shape.dim[0].size = 1
    (tmp_path / "in.pb").write_bytes(graph_def.SerializeToString())

    output = cli("explain", tmp_path / "in.pb", "--html", tmp_path / "page.html", "--no-timing")
    assert "[red]" in output
    seen = in_browser(tmp_path)
    assert seen["kinds"] == ["stock", *["own blocked"] * 2, "conversion", "stock", "native"]
    name, op, run_by, *origin = seen["tooltips"][2].splitlines()
    assert run_by.startswith("Run by own loops: ") and run_by.endswith(" convolution")
    assert [name, op, *origin] == [
        HOSTILE,
        "_MklBlockedConv",
        "Made by the rule convolution from:",
        "Conv2D_1",
        HOSTILE,
    ]
    assert seen["elements"] == seen["overlaps"] == seen["clipped"] == 0 < seen["patterns"]


@pytest.mark.blocked
def test_the_terminal_and_json(tmp_path):
    write_saved_model(tmp_path / "in")
    options = ["--signature", "serving_default", "--json", tmp_path / "r.json"]
    output = cli("explain", tmp_path / "in", *options, "--html", tmp_path / "page.html")
    for part in ("_MklBlockedConv", "convolution", "forced by", "Share of the time: "):
        assert part in output
    report = json.loads((tmp_path / "r.json").read_text())
    assert 0 < report["kernel_share"] < 1 and report["rewrites"][0]["sources"] == ["Conv2D", "Relu"]
    assert report["share_by_engine"]["own"] > 0 == report["share_by_engine"]["library"]
    assert report["rewrites"][0]["input_shapes"] == [[None, 7, 6, 5], [3, 3, 5, 4]]
    assert "of __inference_predict" in (tmp_path / "page.html").read_text()

    output = cli("explain", tmp_path / "in", "--target", "native", "--no-timing")
    assert "variable-weights" in output and "Freeze the model" in output


@pytest.mark.blocked
def test_the_report_opens_with_the_times_and_the_largest_costs(tmp_path):
    def build():
        y = tf.nn.conv2d(image((1, 64, 64, 32)), weights(3, 3, 32, 32), 1, "SAME")
        tf.math.lgamma(y, name="y")

    output, page, report = explained(tmp_path, graph_of(build))
    assert re.match(r"A call takes [\d.]+ ms in stock TensorFlow and [\d.]+ ms rewritten", output)
    assert output.index("What costs most") < output.index("What runs the new ops")
    assert page.index("A call takes") < page.index("What costs most") < page.index('id="graph"')
    costs = {each["what"]: each for each in report["largest_costs"]}
    assert "no rule takes this op" in costs["1 Lgamma"]["reason"]
    assert "write a rule" in costs["1 Lgamma"]["advice"]
    assert min(report["calls"].values()) > 0


@pytest.mark.blocked
def test_a_signature_is_counted_alone(tmp_path):
    module, spec = tf.Module(), [tf.TensorSpec((None, 7, 6, 5))]
    module.w = tf.Variable(weights(3, 3, 5, 4))
    signatures = {
        "convolve": tf.function(
            lambda x: tf.nn.conv2d(x, module.w, 1, "SAME"), input_signature=spec
        ),
        "multiply": tf.function(lambda x: tf.sin(x @ weights(5, 4)), input_signature=spec),
    }
    tf.saved_model.save(module, tmp_path / "in", signatures)
    files = "--json", tmp_path / "r.json", "--html", tmp_path / "p.html"
    output = cli("explain", tmp_path / "in", "--signature", "convolve", "--no-timing", *files)
    report = json.loads((tmp_path / "r.json").read_text())
    assert [each["op"] for each in report["rewrites"]] == ["_MklBlockedConv"]
    assert report["ops_before"]["Conv2D"] == 1 and "SaveV2" not in report["ops_before"]
    assert "_MklDense" not in output + (tmp_path / "p.html").read_text()
    assert "_MklDense" in cli("explain", tmp_path / "in", "--no-timing")


@pytest.mark.blocked
def test_a_notebook_times_a_model_with_a_vocabulary():
    entries = tf.lookup.KeyValueTensorInitializer(["red", "blue"], tf.constant([1, 2], tf.int64))
    ids, table, w = tf.lookup.StaticHashTable(entries, 0), weights(3, 16), weights(16, 4)
    fast = mkl.function(lambda words: tf.gather(table, ids.lookup(words)) @ w)
    assert "A call takes" in fast.explain(tf.constant(["blue", "green"]))._repr_html_()


@pytest.mark.blocked
def test_in_a_notebook():
    w, calls, x = tf.Variable(weights(3, 3, 5, 4)), [], data(2, 7, 6, 5)
    fast = mkl.function(lambda x, k=2.0: tf.nn.conv2d(x, w, 2, "SAME") * k)
    shown = html.unescape(fast.explain(x)._repr_html_())
    assert re.search(r"Share of the time: .*own loops \d", shown) and 'class="own blocked"' in shown
    assert "Run by own loops: direct convolution\n" in shown and "oneDNN" not in shown
    assert "no input values" in fast.explain(tf.TensorSpec(x.shape))._repr_html_()
    noisy = mkl.function(lambda x: (tf.py_function(lambda: calls.append(1), [], []), fast(x))[1])
    assert "would repeat" in noisy.explain(x)._repr_html_() and not calls


def two_layers(groups=1, channels=8):
    """The second reads a layout-dependent op, for which the graph records no shape."""

    def build():
        x = image((1, 16, 16, channels))
        y = tf.nn.conv2d(x, weights(3, 3, 8, 8), 2, "SAME", name="first")
        tf.sin(tf.nn.conv2d(y, weights(3, 3, 8 // groups, 8), 1, "SAME", name="second"), name="y")

    return graph_of(build)


def explained(folder, graph_def, *options, config=""):
    """The terminal's text, the page's and the JSON."""
    (folder / "in.pb").write_bytes(graph_def.SerializeToString())
    (folder / "c.toml").write_text(config)
    files = [
        "--config",
        folder / "c.toml",
        "--json",
        folder / "r.json",
        "--html",
        folder / "p.html",
    ]
    output = cli("explain", folder / "in.pb", *files, *options)
    return output, (folder / "p.html").read_text(), json.loads((folder / "r.json").read_text())


DIRECT = "own", "own loops: direct convolution"
WINOGRAD = "own", r"own loops: Winograd F\(\dx\d, 3x3\) convolution"
PRIMITIVE = "onednn", "oneDNN's primitive: convolution"
NATIVE = "native", "TensorFlow's oneDNN kernel"
EITHER = "own", r"own loops: (direct|Winograd F\(\dx\d, 3x3\)) convolution"


@pytest.mark.parametrize(
    ("target", "config", "groups", "first", "second"),
    [
        pytest.param("blocked", *case, id=name, marks=pytest.mark.blocked)
        for name, case in {
            "default": ("", 1, DIRECT, EITHER),
            "winograd": ('algorithm = "winograd"', 1, DIRECT, WINOGRAD),
            "onednn": ('algorithm = "onednn"', 1, PRIMITIVE, PRIMITIVE),
            "grouped": ("", 2, DIRECT, PRIMITIVE),
        }.items()
    ]
    + [pytest.param("native", "", 1, NATIVE, NATIVE, id="native")],
)
def test_what_runs_each_op(tmp_path, target, config, groups, first, second):
    output, page, report = explained(
        tmp_path, two_layers(groups), "--target", target, config=config
    )
    nodes = {each["node"]: each for each in report["nodes"]}
    for name, (engine, text) in {"first": first, "second": second}.items():
        node = nodes[name]
        assert node["engine"] == engine and re.fullmatch(text, node["run_by"])
        assert re.search(rf"{node['op']} +[\d.]+ +{text}", output)
        assert f"{name}\n{node['op']}\nRun by {node['run_by']}\n" in html.unescape(page)
        assert re.search(rf"Share of the time: .*{text.partition(':')[0]} \d", output)
    assert (nodes["y"]["engine"], nodes["y"]["run_by"]) == ("stock", "stock TensorFlow")

    shares, used = report["share_by_engine"], {first[0], second[0]}
    assert sum(shares.values()) == pytest.approx(1)
    assert {name for name, share in shares.items() if share} - {"conversion"} == {*used, "stock"}
    assert ("oneDNN" in output) == ("oneDNN" in page) == (used != {"own"})


@pytest.mark.blocked
def test_an_engine_that_unknown_sizes_decide_is_not_claimed(tmp_path):
    _, _, report = explained(tmp_path, two_layers(channels=None), "--no-timing")
    node = next(each for each in report["nodes"] if each["node"] == "first")
    assert node["engine"] == "library" and node["run_by"].endswith("by the shape of the input")
    assert report["share_by_engine"] is report["kernel_share"] is None


@pytest.mark.blocked
@pytest.mark.parametrize(("layout", "work"), [("nhwc", "nothing"), ("channel_blocked", "oneDNN")])
def test_what_a_conversion_does(tmp_path, layout, work):
    _, _, report = explained(tmp_path, two_layers(), "--no-timing", config=f'layout = "{layout}"')
    (text,) = [each["run_by"] for each in report["nodes"] if each["engine"] == "conversion"]
    assert text.startswith(f"layout conversion: {work}")


@pytest.mark.blocked
def test_a_model_that_was_rewritten_before(tmp_path):
    graph_def = mkl.rewrite(two_layers(groups=2), ["y:0"], target="blocked").graph_def
    _, _, report = explained(tmp_path, graph_def, "--no-timing")
    engines = {each["node"]: each["engine"] for each in report["nodes"]}
    assert (engines["first"], engines["second"]) == ("own", "library")


def test_stock_ops_from_a_users_rule(tmp_path):
    (tmp_path / "rules.py").write_text(
        "import tensorflow as tf, tf_mkl_passes as mkl\n"
        f"rule = mkl.Rule({HOSTILE!r}, lambda x: tf.sin(x), lambda x: tf.cos(tf.abs(x)))"
    )
    options = "--rules", tmp_path / "rules.py"
    output, page, report = explained(tmp_path, two_layers(), *options)
    made = {each["op"]: each["run_by"] for each in report["nodes"] if each["engine"] == "rule"}
    assert made == dict.fromkeys(("Abs", "Cos"), f"a stock op from your rule {HOSTILE}")
    assert report["share_by_engine"]["rule"] > 0 and "a stock op from your rule" in output
    assert 'class="rule"' in page and "<script" not in page and HOSTILE in html.unescape(page)

    output = cli("rewrite", tmp_path / "in.pb", "-o", tmp_path / "out.pb", *options)
    assert "your rules made 1 replacements, 2 kernels replace 2 nodes" in output


def test_what_is_left_stock_is_ranked_by_its_time(tmp_path):
    def build():
        w = weights(3, 3, 32, 32)
        compiled = tf.function(lambda x: tf.nn.conv2d(x, w, 1, "SAME"), jit_compile=True)
        y = tf.math.lgamma(compiled(tf.nn.avg_pool2d(image((1, 64, 64, 32)), 2, 1, "SAME")))
        tf.reduce_prod(y, -1, name="y")

    output, _, report = explained(tmp_path, graph_of(build))
    timed = {each["op"]: each for each in report["left_stock"] if each["seconds"]}
    assert (
        timed["PartitionedCall"]["code"] == "jit-compile" and timed["Lgamma"]["code"] == "no-rule"
    )
    assert timed["Prod"]["nodes"] == ["y"] and "no rule takes this op" in output
    seconds = [each["seconds"] or 0 for each in report["left_stock"]]
    assert seconds == sorted(seconds, reverse=True)


def test_the_page_works_without_graphlay(tmp_path):
    script = """
        import sys
        sys.modules["graphlay"] = None  # so that importing it fails
        from cli_helpers import cli, write_frozen
        from pathlib import Path
        folder = Path(sys.argv[1])
        cli("explain", write_frozen(folder / "in.pb"), "--html", folder / "page.html")
    """
    python(script, tmp_path)
    page = (tmp_path / "page.html").read_text()
    assert "need the package graphlay" in page and "_Mkl" in page
