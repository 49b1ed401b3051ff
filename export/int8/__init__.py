"""The trunk in 8-bit integers, with static scales, for ONNX Runtime on a CPU."""
