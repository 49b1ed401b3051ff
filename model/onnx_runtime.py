"""ONNX Runtime, imported so that it reports nothing to its makers."""

import os

# It reports telemetry unless this is set before it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

__all__ = ["UNREADABLE", "native", "onnxruntime"]

# What opening a file that is not a sound graph raises.
UNREADABLE = (
    native.Fail,
    native.InvalidArgument,
    native.InvalidGraph,
    native.InvalidProtobuf,
    native.NotImplemented,
    native.RuntimeException,
)
