"""The optimisers, and one training step after another. A restored trainer continues exactly."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from skewbox.model.data.augmentation import Crop, CropSampler
from skewbox.model.engine.cpu_layers import fuse_batch_norms, speed_up_depthwise_gradients
from skewbox.model.engine.losses import Objective
from skewbox.model.engine.parallel import (
    batch_indices,
    load_batches,
    loader_workers,
    rank_and_count,
)
from skewbox.model.engine.recipe import MixedPrecision, Recipe
from skewbox.model.errors import TrainingError
from skewbox.model.host import cpu_features
from skewbox.model.modeling.detector import OrientedRcnn

# Narrower weights are outputs or filters, which orthogonal updates do not suit.
_MIN_MATRIX_SIDE = 32


def build_optimisers(model: nn.Module, recipe: Recipe) -> list[Optimizer]:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    rate, decay = recipe.learning_rate, recipe.weight_decay
    if recipe.optimiser == "sgd":
        return [torch.optim.SGD(trained, rate, momentum=0.9, weight_decay=decay)]
    matrices: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for parameter in trained:
        is_wide = parameter.ndim > 1 and min(parameter.shape[:2]) >= _MIN_MATRIX_SIDE
        (matrices if is_wide else others).append(parameter)
    return [
        Muon(matrices, rate, decay),
        torch.optim.AdamW(others, rate, betas=(0.9, 0.99), weight_decay=0.0, fused=True),
    ]


class Muon(Optimizer):
    """Momentum, orthogonalised (Jordan et al., 2024). torch's own refuses convolution kernels."""

    def __init__(self, parameters: list[nn.Parameter], rate: float, decay: float) -> None:
        super().__init__(parameters, {"lr": rate, "weight_decay": decay, "momentum": 0.95})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - group["momentum"])
                update = _orthogonalise(weight.grad.lerp(average, group["momentum"]).flatten(1))
                # This scale gives the update AdamW's usual size, so both share a learning rate.
                scale = 0.2 * max(update.shape) ** 0.5
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * scale)


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Pushes every singular value towards 1 by Newton–Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    x = (matrix / (matrix.norm() + 1e-7)).bfloat16()
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


def learning_rate(recipe: Recipe, step: int, steps: int) -> float:
    done = step / steps
    if recipe.decay == "linear":
        factor = min(1.0, (1 - done) / 0.8)
    else:
        factor = 0.1 ** ((done >= 8 / 12) + (done >= 11 / 12))
    return recipe.learning_rate * factor * min(1.0, (step + 1) / recipe.warmup_steps)


class Trainer:
    """Takes training steps. In a process group, each member takes its share of every batch."""

    def __init__(
        self,
        *,
        detector: OrientedRcnn,
        crops: CropSampler,
        recipe: Recipe,
        steps: int,
        mixed_precision: MixedPrecision = "auto",
    ) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.detector = detector.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.crops, self.recipe, self.steps = crops, recipe, steps
        self.step = 0
        # The parts of this member's last loss.
        self.losses: dict[str, float] = {}
        self._half = _half_type(mixed_precision, self.device)
        self._scaler = torch.amp.GradScaler(
            self.device.type, init_scale=1024, enabled=self._half == torch.float16
        )
        _freeze(self.detector, recipe)
        self.averaged: OrientedRcnn = copy.deepcopy(self.detector).eval()
        if self.device.type == "cpu":
            speed_up_depthwise_gradients(self.detector)
            fuse_batch_norms(self.detector)
        self._learner = self.detector.with_heads(-1)
        self._averaging = _tensors(self.averaged), _tensors(self.detector)
        self._trained = [p for p in self.detector.parameters() if p.requires_grad]
        self._optimisers = build_optimisers(self.detector, recipe)
        self._objective = Objective(detector=self._learner, recipe=recipe)
        self._batches: Iterator[list[Crop]] | None = None

    def advance(self) -> float:
        """Takes one step and returns the batch's loss."""
        indices = batch_indices(self.step, self.recipe.batch_size)
        rank, workers = rank_and_count()
        if self._batches is None:
            steps, size = range(self.step, self.steps), self.recipe.batch_size
            self._batches = load_batches(self.crops, steps, size, loader_workers(self.device))
        rng = np.random.default_rng([self.crops.seed, self.step, 1 + rank])
        losses = self._losses(next(self._batches), rng)
        loss = torch.stack(list(losses.values())).sum()
        self._scaler.scale(loss).backward()
        loss = loss.detach()
        if workers > 1:
            try:
                _average([loss, *(p.grad for p in self._trained)], workers)
            except RuntimeError as error:
                # If a damaged image stopped the other process, reading it here gives its name.
                self._sources(indices)
                raise TrainingError(
                    "another training process stopped; add --resume to go on"
                ) from error
        if not (loss.isfinite() and self._update()):
            sources = self._sources(indices)
            raise TrainingError(f"the loss is not finite at step {self.step + 1}, on {sources}")
        self.step += 1
        weight = 1 / max(1.0, self.recipe.averaged_share * self.step)
        get_ema_multi_avg_fn(1 - weight)(*self._averaging, self.step)
        self.losses = {name: float(value.detach()) for name, value in losses.items()}
        return float(loss)

    def _sources(self, indices: range) -> str:
        return ", ".join(sorted({p.source for i in indices for p in self.crops[i].panes}))

    def _losses(self, batch: list[Crop], rng: np.random.Generator) -> dict[str, Tensor]:
        tiles = torch.from_numpy(np.stack([crop.pixels for crop in batch])).to(self.device)
        with torch.autocast(self.device.type, self._half, enabled=self._half is not None):
            table, levels = self._learner(tiles)
            if not all((level.deltas.sum() + level.logits.sum()).isfinite() for level in levels):
                # No box can be matched, but every member must still share gradients.
                return {"all": torch.stack([p.sum() for p in self._trained]).sum() * torch.nan}
            return self._objective(table, levels, batch, rng)

    def _update(self) -> bool:
        """Whether the run can go on. A float16 gradient that overflows only skips its step."""
        for optimiser in self._optimisers:
            self._scaler.unscale_(optimiser)
        norm = nn.utils.clip_grad_norm_(self._trained, self.recipe.max_gradient_norm)
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = learning_rate(self.recipe, self.step, self.steps)
            if norm.isfinite():
                optimiser.step()
            optimiser.zero_grad()
        self._scaler.update()
        return bool(norm.isfinite()) or (
            self._scaler.is_enabled() and self._scaler.get_scale() >= 1
        )

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "detector": self.detector.state_dict(),
            "averaged": self.averaged.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
            "scaler": self._scaler.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.step, self._batches = state["step"], None
        self.detector.load_state_dict(state["detector"])
        self.averaged.load_state_dict(state["averaged"])
        for optimiser, own in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(own)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


def _tensors(model: nn.Module) -> list[Tensor]:
    return [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]


def _freeze(detector: OrientedRcnn, recipe: Recipe) -> None:
    backbone = detector.train().backbone
    for part in (backbone.stem, *backbone.stages[: recipe.frozen_stages]):
        part.requires_grad_(False).eval()
    if recipe.frozen_backbone_norms:
        backbone.eval()
    if len(detector.added):
        # Nothing that the model's other classes depend on may change.
        detector.eval().requires_grad_(False)
        detector.added[-1].requires_grad_(True)


def _average(tensors: list[Tensor], workers: int) -> None:
    flat = torch.cat([tensor.flatten() for tensor in tensors]) / workers
    distributed.all_reduce(flat)
    for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(mean.view(tensor.shape))


def _half_type(choice: MixedPrecision, device: torch.device) -> torch.dtype | None:
    """Chooses the type for autocast. Emulated bfloat16 is slower than float32."""
    if choice != "auto":
        return {"bf16": torch.bfloat16, "fp16": torch.float16, "off": None}[choice]
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_native else torch.float16
    return torch.bfloat16 if "avx512bf16" in cpu_features() else None
