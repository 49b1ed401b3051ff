"""Each block against a direct float64 reading of its paper's equations, in NumPy."""

import numpy as np
import pytest
import torch

from skewbox.model.modeling.blocks.ad3i import (
    DomainInteraction,
    DualDomainBlock,
    FrequencySelection,
    SpatialSelection,
    resample_filter,
)
from skewbox.model.modeling.blocks.eupea import eupea
from skewbox.model.ops.fft_filter import FftFilter, MatrixFftFilter

CHANNELS = 8
SHAPES = [(12, 12), (9, 14), (16, 7)]


def randomised(module):
    """The module in float64 with random weights, and those weights as arrays."""
    torch.manual_seed(0)
    for parameter in module.double().parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return module, {name: value.numpy() for name, value in module.state_dict().items()}


def maps(shape, seed=0):
    return np.random.default_rng(seed).normal(size=(2, CHANNELS, *shape))


def run(function, *inputs):
    return function(*map(torch.from_numpy, inputs)).detach().numpy()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def convolve(x, weights, name):
    kernel, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
    if kernel.ndim == 2:
        kernel = kernel[..., None, None]
    size = kernel.shape[2]
    padded = np.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), axis=(1, 2))
    rule = "chwij,ocij->ohw" if kernel.shape[1] == len(x) else "chwij,cxij->chw"
    return np.einsum(rule, windows, kernel) + bias[:, None, None]


@pytest.mark.parametrize("shape", SHAPES)
def test_sas_follows_equations_1_to_8(shape):
    module, w = randomised(SpatialSelection(channels=CHANNELS))
    assert [w[f"wide.{i}.weight"].shape[2] for i in range(4)] == [5, 7, 9, 11]
    for x, result in zip(maps(shape), run(module, maps(shape)), strict=True):
        x1 = convolve(x, w, "narrow")
        x2 = sum(convolve(x1, w, f"wide.{i}") for i in range(4))
        x3 = np.concatenate([convolve(x1, w, "halve_narrow"), convolve(x2, w, "halve_wide")])
        s1, s2 = sigmoid(convolve(np.stack([x3.mean(0), x3.max(0)]), w, "select"))
        np.testing.assert_allclose(result, x * (s1 * x1 + s2 * x2), atol=1e-10)


def interpolate_filter(grid, height, width):
    """One channel's complex grid, linearly interpolated in normalised frequency."""
    rows, columns = grid.shape
    down = [np.interp(np.fft.fftfreq(height), np.fft.fftfreq(rows), c, period=1) for c in grid.T]
    across = np.linspace(0, 0.5, columns)
    return np.array([np.interp(np.fft.rfftfreq(width), across, row) for row in np.transpose(down)])


@pytest.mark.parametrize("shape", SHAPES)
def test_fas_follows_equations_9_to_13(shape):
    module, w = randomised(FrequencySelection(channels=CHANNELS, grid=(6, 4)))
    grids = w["filter"][:, 0] + 1j * w["filter"][:, 1]
    static = np.array([interpolate_filter(grid, *shape) for grid in grids])
    for x, result in zip(maps(shape), run(module, maps(shape)), strict=True):
        pooled = x.mean((1, 2), keepdims=True)
        gate = sigmoid(convolve(convolve(pooled, w, "squeeze"), w, "expand"))
        # NumPy drops the part of the edge columns that is not Hermitian, as the layer must.
        expected = np.fft.irfft2(static * gate * np.fft.rfft2(x), s=shape)
        np.testing.assert_allclose(result, expected, atol=1e-10)


@pytest.mark.parametrize("shape", SHAPES)
def test_resampled_filter_is_the_spectrum_of_a_real_kernel(shape):
    grid = np.random.default_rng(0).normal(size=(3, 2, 16, 9))
    parts = run(lambda g: resample_filter(g, *shape), grid)
    spectrum = parts[:, 0] + 1j * parts[:, 1]
    np.testing.assert_allclose(np.fft.rfft2(np.fft.irfft2(spectrum, s=shape)), spectrum, atol=1e-12)


def test_fas_filter_starts_at_one():
    response = resample_filter(FrequencySelection(channels=4, grid=(16, 9)).filter, 10, 13)
    torch.testing.assert_close(response[:, 0], torch.ones(4, 10, 7))
    assert not response[:, 1].any()


@pytest.mark.parametrize("shape", [*SHAPES, (1, 1), (200, 200)])
@pytest.mark.parametrize("module", [FftFilter(), MatrixFftFilter()], ids=["fft", "matrices"])
def test_fft_filter_in_float32_matches_numpy(module, shape):
    rng = np.random.default_rng(0)
    x, gate = maps(shape), rng.random((2, CHANNELS, 1, 1))
    response = np.fft.rfft2(rng.normal(size=(CHANNELS, *shape)), norm="ortho")
    inputs = x, np.stack([response.real, response.imag], axis=1), gate
    result = run(module, *(values.astype(np.float32) for values in inputs))
    expected = np.fft.irfft2(response * gate * np.fft.rfft2(x), s=shape)
    np.testing.assert_allclose(result, expected, atol=2e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_ddfi_follows_equations_14_to_21_at_the_training_size(shape):
    module, w = randomised(DomainInteraction(channels=CHANNELS, training_area=np.prod(shape)))

    def project(x, domain):
        normal = (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5)
        scale, shift = (w[f"{domain}.norm.{part}"][:, None, None] for part in ("weight", "bias"))
        return convolve(normal * scale + shift, w, f"{domain}.qkv").reshape(3, CHANNELS, -1)

    def attend(q, k, v):
        odds = np.exp(q @ k.T / np.sqrt(CHANNELS * np.prod(shape)))
        return (odds / odds.sum(1, keepdims=True) @ v).reshape(CHANNELS, *shape)

    inputs = maps(shape, 1), maps(shape, 2)
    for spatial, frequency, result in zip(*inputs, run(module, *inputs), strict=True):
        (q2, k1, v1), (q1, k2, v2) = project(spatial, "spatial"), project(frequency, "frequency")
        first = convolve(attend(q1, k1, v1), w, "spatial.halve")
        joined = np.concatenate([first, convolve(attend(q2, k2, v2), w, "frequency.halve")])
        pooled = joined.mean((1, 2)) + joined.max((1, 2))
        gate = sigmoid(np.correlate(pooled, w["channel_gate.weight"][0, 0], "same"))
        np.testing.assert_allclose(result, joined * gate[:, None, None], atol=1e-10)


def test_ddfi_gives_the_same_result_on_a_larger_tile_of_the_same_ground():
    module, _ = randomised(DomainInteraction(channels=CHANNELS, training_area=36))
    inputs = maps((6, 6), 1), maps((6, 6), 2)
    tiled = run(module, *(np.tile(x, (3, 3)) for x in inputs))
    np.testing.assert_allclose(tiled, np.tile(run(module, *inputs), (3, 3)), atol=1e-10)


@pytest.mark.parametrize("variant", ["sas", "fas", "full"])
def test_dual_domain_block_starts_as_the_identity_and_can_leave_it(variant):
    block = DualDomainBlock(
        variant=variant, channels=CHANNELS, filter_grid=(4, 3), training_area=36
    )
    x = torch.from_numpy(maps((6, 6))).float()
    result = block(x)
    assert torch.equal(result, x)
    result.square().sum().backward()
    assert block.gain.grad.abs().min() > 0


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("variant", ["full", "distance", "correlation", "absolute"])
def test_eupea_follows_equations_2_to_9(variant, shape):
    def rescaled(values):
        return (values - values.min()) / (values.max() - values.min())

    batch = maps(shape) * np.array([1, 30])[:, None, None, None]
    results = run(lambda x: eupea(x, variant), batch)
    for x, result in zip(batch.reshape(-1, *shape), results.reshape(-1, *shape), strict=True):
        squared = (x - x.mean()) ** 2
        distance = np.abs(x - x.mean()) if variant == "absolute" else np.sqrt(squared.sum(0))
        rho = squared / (4 * (squared.sum() / (x.size - 1) + 0.001)) + 0.5
        terms = {"distance": rescaled(distance), "correlation": rescaled(rho)}
        information = terms.get(variant, sum(terms.values()))
        np.testing.assert_allclose(result, sigmoid(information) * x, atol=1e-9)


@pytest.mark.parametrize("variant", ["full", "distance", "correlation", "absolute"])
@pytest.mark.parametrize("value", [0.0, 3.0])
def test_eupea_of_a_constant_map_is_finite(variant, value):
    x = torch.full((1, 2, 4, 4), value, requires_grad=True)
    result = eupea(x, variant)
    result.sum().backward()
    torch.testing.assert_close(result, x / 2)
    assert x.grad.isfinite().all()


def test_eupea_does_not_overflow_half_precision():
    x = torch.from_numpy(maps((12, 12)) * 1000)
    torch.testing.assert_close(eupea(x.half()).double(), eupea(x), rtol=5e-3, atol=0.1)
