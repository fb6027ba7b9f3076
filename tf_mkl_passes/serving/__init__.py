"""The `serve` command's server, which has TensorFlow Serving's interface. Private."""
