"""TensorRT plugins, and the engine builder."""
