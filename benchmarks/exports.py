"""Writes a workload in the forms that other runtimes and sessions load."""

import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import suites
import tensorflow as tf


class Exports:
    """Each method writes one kind of file into the folder."""

    def __init__(self, name: str, folder: Path) -> None:
        self._workload, self._folder = suites.build(name), folder
        self._function = tf.function(self._workload.call, input_signature=self._workload.signature)

    def inputs(self) -> tuple[Any, Any]:
        return self._workload.examples, self._workload.unseen

    def onnx(self) -> None:
        """Also writes the frozen graph, and the samples that the peers quantize with."""
        import tf2onnx

        traced, work = self._function.get_concrete_function(), self._workload
        inputs = [tensor.name for tensor in traced.inputs[: len(work.signature)]]
        outputs = [tensor.name for tensor in traced.outputs]
        frozen = tf2onnx.tf_loader.from_function(traced, inputs, outputs)
        (self._folder / "model.pb").write_bytes(frozen.SerializeToString())
        (self._folder / "samples").write_bytes(
            pickle.dumps((work.calibration, work.is_transformer))
        )
        names, path = {"input_names": inputs, "output_names": outputs}, self._folder / "model.onnx"
        tf2onnx.convert.from_graph_def(_without_erfc(frozen), **names, opset=18, output_path=path)

    def tflite(self) -> None:
        """The converter needs static shapes for loops, so each example gets a file of its own."""
        for example in self._workload.examples:
            traced = tf.function(self._workload.call).get_concrete_function(
                *(tf.TensorSpec(x.shape, x.dtype) for x in example)
            )
            content = tf.lite.TFLiteConverter.from_concrete_functions([traced]).convert()
            (self._folder / f"{example[0].shape}.tflite").write_bytes(content)

    def stock_model(self, path: Path) -> Any:
        """A signature takes only tensors, so sparse ones come in parts. Returns its tracer."""
        nested, module = self._workload.signature, tf.Module()
        specs = enumerate(tf.nest.flatten(nested, expand_composites=True))
        trace = tf.function(
            input_signature=[tf.TensorSpec(s.shape, s.dtype, f"x{i}") for i, s in specs]
        )
        serve = trace(lambda *x: self._workload.call(*tf.nest.pack_sequence_as(nested, x, True)))
        module.weights = [*serve.get_concrete_function().variables]
        tf.saved_model.save(module, path, serve)
        return trace

    def saved_models(self) -> None:
        trace = self.stock_model(stock := self._folder / "stock")
        tf.saved_model.save(tf.Module(), self._folder / "empty", trace(lambda *x: x[0]))
        command = ["rewrite", stock, "-o", self._folder / "rewritten", "--freeze"]
        subprocess.run([sys.executable, "-m", "tf_mkl_passes", *command], check=True, timeout=300)


def _without_erfc(graph_def: Any) -> Any:
    """tf2onnx has Erf only. This is the gelu that ONNX Runtime fuses: 1 + erf(x / sqrt 2)."""
    nodes = {node.name: node for node in graph_def.node}
    for node in [node for node in graph_def.node if node.op == "Erfc"]:
        product = nodes[node.input[0]]
        negation = next(nodes[name] for name in product.input if nodes[name].op == "Neg")
        negation.op = "Identity"
        erf = graph_def.node.add(
            name=f"{node.name}/erf", op="Erf", input=node.input, attr=node.attr
        )
        one = graph_def.node.add(
            name=f"{node.name}/one", op="Const", attr={"dtype": node.attr["T"]}
        )
        one.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(1.0))
        node.op, node.input[:] = "AddV2", [erf.name, one.name]
    return graph_def
