"""The Triton kernels against the CPU ops: on a GPU if there is one, or else interpreted."""

import os
import subprocess
import sys

import pytest
import torch

from skewbox.model.ops.fft_filter import FftFilter
from skewbox.model.ops.roi_align import RoiGrid, RotatedRoiAlign
from support.paths import SUPPORT

pytest.importorskip("triton")
from harness import kernel_checks

pytestmark = pytest.mark.slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


# One check feeds in NaN on purpose.
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("check", kernel_checks.CHECKS, ids=lambda check: check.__name__)
def test_kernel_matches_the_reference(check):
    check(DEVICE)


@pytest.mark.parametrize("shape", [(4, 6), (5, 7)])
def test_fft_filter_gradients_match_finite_differences(shape):
    torch.manual_seed(0)
    sizes = (2, 2, *shape), (2, 2, shape[0], shape[1] // 2 + 1), (2, 2, 1, 1)
    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in sizes]
    assert torch.autograd.gradcheck(FftFilter(), inputs)


def test_roi_align_gradient_matches_finite_differences():
    table, rois, tile_shape = kernel_checks.roi_inputs(channels=1)
    pool = RotatedRoiAlign(RoiGrid(4, 4, 2, 2, 8.0, 0.5))
    inputs = table.double().requires_grad_(), rois.double(), tile_shape
    assert torch.autograd.gradcheck(pool, inputs, fast_mode=True)


def test_every_kernel_compiles_for_ampere_and_hopper(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = SUPPORT / "compile_kernels.py"
    result = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    kernels = ("roi_align_kernel", "filter_kernel", "overlap_kernel", "scan_kernel")
    assert set(result.stdout.splitlines()) == {f"{k} sm_{a}" for k in kernels for a in (80, 90)}
