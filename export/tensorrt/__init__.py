"""TensorRT: the plugins, the engine builder, and the logger and types that they share."""

import tensorrt as trt
import torch

# TensorRT keeps the first logger that it is given.
LOGGER = trt.Logger(trt.Logger.WARNING)

TORCH_TYPES = {
    trt.DataType.FLOAT: torch.float32,
    trt.DataType.HALF: torch.float16,
    trt.DataType.INT32: torch.int32,
    trt.DataType.INT64: torch.int64,
}
