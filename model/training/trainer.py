"""One training step after another. A restored trainer continues exactly as it would have."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from skewbox.model.data.crops import Crop, CropSampler
from skewbox.model.errors import TrainingError
from skewbox.model.network.detector import Detector
from skewbox.model.training.batch_norm import fuse_batch_norms
from skewbox.model.training.checkpoint import MixedPrecision
from skewbox.model.training.depthwise import speed_up_depthwise_gradients
from skewbox.model.training.distillation import Teacher
from skewbox.model.training.loading import batch_indices, load_batches, loader_workers
from skewbox.model.training.losses import Objective
from skewbox.model.training.optimisers import build_optimisers, learning_rate
from skewbox.model.training.processes import rank_and_count
from skewbox.model.training.recipe import Recipe


class Trainer:
    """In a process group, each member takes its share of every batch."""

    def __init__(
        self,
        *,
        detector: Detector,
        crops: CropSampler,
        recipe: Recipe,
        steps: int,
        mixed_precision: MixedPrecision = "auto",
        teacher: Teacher | None = None,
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
        self.averaged: Detector = copy.deepcopy(self.detector).eval()
        if self.device.type == "cpu":
            speed_up_depthwise_gradients(self.detector)
            fuse_batch_norms(self.detector)
        self._averaging = _tensors(self.averaged), _tensors(self.detector)
        self._trained = [p for p in self.detector.parameters() if p.requires_grad]
        self._optimisers = build_optimisers(self.detector, recipe)
        self._teacher = teacher
        if teacher is not None:
            teacher.detector.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._objective = Objective(detector=self.detector, recipe=recipe, teacher=teacher)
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
        with torch.no_grad():
            weight = 1 / max(1.0, self.recipe.averaged_share * self.step)
            torch._foreach_lerp_(*self._averaging, weight)
        self.losses = {name: float(value.detach()) for name, value in losses.items()}
        return float(loss)

    def _sources(self, indices: range) -> str:
        return ", ".join(sorted({p.source for i in indices for p in self.crops[i].panes}))

    def _losses(self, batch: list[Crop], rng: np.random.Generator) -> dict[str, Tensor]:
        tiles = torch.from_numpy(np.stack([crop.pixels for crop in batch])).to(self.device)
        with torch.autocast(self.device.type, self._half, enabled=self._half is not None):
            table, levels = self.detector(tiles)
            if not all((level.deltas.sum() + level.logits.sum()).isfinite() for level in levels):
                # No box can be matched, but every member must still share gradients.
                return {"all": torch.stack([p.sum() for p in self._trained]).sum() * torch.nan}
            return self._objective(tiles, table, levels, batch, rng)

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
            "teacher": self._teacher and self._teacher.detector.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.step, self._batches = state["step"], None
        if self._teacher is not None:
            self._teacher.detector.load_state_dict(state["teacher"])
        self.detector.load_state_dict(state["detector"])
        self.averaged.load_state_dict(state["averaged"])
        for optimiser, own in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(own)
        if state.get("scaler"):
            self._scaler.load_state_dict(state["scaler"])


def _tensors(model: nn.Module) -> list[Tensor]:
    return [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]


def _freeze(detector: Detector, recipe: Recipe) -> None:
    backbone = detector.train().backbone
    for part in (backbone.stem, *backbone.stages[: recipe.frozen_stages]):
        part.requires_grad_(False).eval()
    if recipe.frozen_backbone_norms:
        backbone.eval()
    if recipe.frozen_norms:
        detector.eval()


def _average(tensors: list[Tensor], workers: int) -> None:
    flat = torch.cat([tensor.flatten() for tensor in tensors]) / workers
    distributed.all_reduce(flat)
    for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(mean.view(tensor.shape))


def _half_type(choice: MixedPrecision, device: torch.device) -> torch.dtype | None:
    """Emulated bfloat16 is slower than float32."""
    if choice != "auto":
        return {"bf16": torch.bfloat16, "fp16": torch.float16, "off": None}[choice]
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if is_native else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None
