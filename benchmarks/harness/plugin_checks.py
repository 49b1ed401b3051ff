"""Drives each TensorRT plugin directly, on real TensorRT classes, and compares with the CPU op."""

import tensorrt as trt
import torch
from torch.testing import assert_close

from harness.kernel_checks import GRIDS, fft_inputs, roi_inputs
from skewbox.export.tensorrt import TORCH_TYPES
from skewbox.export.tensorrt.plugins import Creator, FftFilterPlugin, RotatedRoiAlignPlugin
from skewbox.model.ops.fft_filter import FftFilter
from skewbox.model.ops.roi_align import RotatedRoiAlign


def describe(tensor):
    description = trt.PluginTensorDesc()
    description.dims = trt.Dims(list(tensor.shape))
    description.type = next(own for own, dtype in TORCH_TYPES.items() if dtype == tensor.dtype)
    return description


def restored(kind, values, device):
    """A plugin as an engine would bring it back: from serialised fields, attached to a context."""
    original = kind(values, device)
    plugin = Creator(kind, device).create_plugin("layer", original.get_fields_to_serialize(), None)
    assert plugin.values == values
    return plugin.attach_to_context(None)


def enqueue(plugin, inputs, like):
    inputs = [tensor.to(plugin.device).contiguous() for tensor in inputs]
    output = torch.full(like.shape, torch.nan, dtype=like.dtype, device=plugin.device)
    devices = torch.get_device_module(plugin.device)
    devices.synchronize()
    stream = torch.cuda.Stream() if plugin.device == "cuda" else None
    descriptions = [describe(tensor) for tensor in inputs], [describe(output)]
    addresses = [tensor.data_ptr() for tensor in inputs], [output.data_ptr()]
    plugin.enqueue(*descriptions, *addresses, 0, stream.cuda_stream if stream else 0)
    devices.synchronize()
    return output.cpu()


def fft_filter_plugin(device):
    plugin = restored(FftFilterPlugin, {}, device)
    for shape in [(8, 8), (9, 14)]:
        inputs = fft_inputs(*shape)
        expected = FftFilter()(*inputs)
        assert_close(enqueue(plugin, inputs, expected), expected, atol=1e-4, rtol=0)


def roi_align_plugin(device):
    for grid, dtype, tolerance in zip(
        GRIDS, (torch.float32, torch.float16), (1e-4, 4e-3), strict=True
    ):
        table, rois, tile_shape = roi_inputs(32)
        inputs = table.to(dtype), rois, tile_shape
        expected = RotatedRoiAlign(grid)(*inputs)
        plugin = restored(RotatedRoiAlignPlugin, grid._asdict(), device)
        assert_close(enqueue(plugin, inputs, expected), expected, atol=tolerance, rtol=0)


CHECKS = [fft_filter_plugin, roi_align_plugin]
