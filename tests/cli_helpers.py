import keras
import tensorflow as tf
from click.testing import CliRunner
from helpers import conv, data, graph_of, image, v1, weights

from tf_mkl_passes.cli import main


def cli(*args, status=0):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def frozen_graph():
    def build():
        y = tf.nn.relu(conv(5, 8)(image((None, 7, 6, 5))), name="first")
        y = tf.nn.bias_add(conv(8, 3)(y), tf.constant(data(3), name="bias"), name="second")
        tf.sin(y, name="y")

    return graph_of(build)


def write_frozen(path):
    path.write_bytes(frozen_graph().SerializeToString())
    return path


def keras_model():
    layers = [
        keras.layers.Conv2D(4, 3, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(3),
    ]
    return keras.Sequential([keras.Input((7, 6, 5), name="x"), *layers])


class Served(tf.Module):
    """Two signatures, a variable that one of them writes, and a table read from an asset."""

    def __init__(self, vocabulary):
        self.w, self.calls = tf.Variable(weights(3, 3, 5, 4)), tf.Variable(0.0)
        lines = tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1)
        self.table = tf.lookup.StaticHashTable(lines, -1)

    @tf.function(input_signature=[tf.TensorSpec((None, 7, 6, 5))])
    def predict(self, x):
        index = tf.cast(self.table.lookup(tf.constant("c")), tf.float32)
        return {"y": tf.nn.relu(tf.nn.conv2d(x, self.w, 1, "SAME")) + index}

    @tf.function(input_signature=[tf.TensorSpec(())])
    def count(self, step):
        return {"calls": self.calls.assign_add(step)}


def write_saved_model(folder):
    vocabulary = folder.with_suffix(".txt")
    vocabulary.write_text("a\nb\nc\n")
    module = Served(vocabulary)
    tf.saved_model.save(
        module, str(folder), {"serving_default": module.predict, "count": module.count}
    )
    vocabulary.unlink()
    return module


def write_v1(folder, checkpoint):
    """A SavedModel with two tag sets and ref variables, and a checkpoint with its .meta file."""
    with tf.Graph().as_default(), v1.Session() as session:
        w = v1.Variable(weights(3, 3, 5, 4), use_resource=False, name="w")
        y = tf.nn.relu(tf.nn.conv2d(x := image((None, 7, 6, 5)), w, 1, "SAME"), name="y")
        session.run(w.initializer)
        signature = {"serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y})}
        v1.train.Saver().save(session, str(checkpoint))
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, ["serve"], signature)
        builder.add_meta_graph(["serve", "other"], signature)
        builder.save()
