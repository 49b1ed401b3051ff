"""How a detector runs: ONNX export and the runtimes."""
