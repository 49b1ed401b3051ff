"""One training step after another. A restored trainer continues exactly as it would have."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from skewbox.model.data.crops import Crop, CropSampler
from skewbox.model.errors import TrainingError
from skewbox.model.network.detector import Detector
from skewbox.model.training.depthwise import speed_up_depthwise_gradients
from skewbox.model.training.losses import Objective
from skewbox.model.training.optimisers import build_optimisers, learning_rate
from skewbox.model.training.recipe import Recipe


class Trainer:
    """In a process group, each member takes its share of every batch."""

    def __init__(
        self, *, detector: Detector, crops: CropSampler, recipe: Recipe, steps: int
    ) -> None:
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.detector = detector.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.crops, self.recipe, self.steps = crops, recipe, steps
        self.step = 0
        _freeze(self.detector, recipe)
        self.averaged: Detector = copy.deepcopy(self.detector).eval()
        if self.device.type == "cpu":
            speed_up_depthwise_gradients(self.detector)
        self._averaging = _tensors(self.averaged), _tensors(self.detector)
        self._trained = [p for p in self.detector.parameters() if p.requires_grad]
        self._optimisers = build_optimisers(self.detector, recipe)
        self._objective = Objective(detector=self.detector, recipe=recipe)

    def advance(self) -> float:
        """Takes one step and returns this member's loss."""
        indices = range(
            self.step * self.recipe.batch_size, (self.step + 1) * self.recipe.batch_size
        )
        shared = distributed.is_initialized()
        rank, workers = (distributed.get_rank(), distributed.get_world_size()) if shared else (0, 1)
        rng = np.random.default_rng([self.crops.seed, self.step, 1 + rank])
        loss = self._loss([self.crops[i] for i in indices[rank::workers]], rng)
        loss.backward()
        if shared:
            try:
                self._share_gradients(workers)
            except RuntimeError as error:
                # If a damaged image stopped the other process, reading it here gives its name.
                self._sources(indices)
                raise TrainingError(
                    "another training process stopped; add --resume to go on"
                ) from error
        if not nn.utils.clip_grad_norm_(self._trained, self.recipe.max_gradient_norm).isfinite():
            sources = self._sources(indices)
            raise TrainingError(f"the loss is not finite at step {self.step + 1}, on {sources}")
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = learning_rate(self.recipe, self.step, self.steps)
            optimiser.step()
            optimiser.zero_grad()
        self.step += 1
        with torch.no_grad():
            weight = 1 / max(1.0, self.recipe.averaged_share * self.step)
            torch._foreach_lerp_(*self._averaging, weight)
        return float(loss.detach())

    def _sources(self, indices: range) -> str:
        return ", ".join(sorted({name for i in indices for name in self.crops[i].sources}))

    def _loss(self, batch: list[Crop], rng: np.random.Generator) -> Tensor:
        tiles = torch.from_numpy(np.stack([crop.pixels for crop in batch])).to(self.device)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=_has_bfloat16(self.device)):
            table, levels = self.detector(tiles)
            if not all((level.deltas.sum() + level.logits.sum()).isfinite() for level in levels):
                # No box can be matched, but every member must learn of it through the gradients.
                return torch.stack([p.sum() for p in self._trained]).sum() * torch.nan
            losses = self._objective(table, levels, [crop.objects for crop in batch], rng)
        return torch.stack(list(losses.values())).sum()

    def _share_gradients(self, workers: int) -> None:
        gradients = [p.grad for p in self._trained]
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / workers
        distributed.all_reduce(flat)
        means = flat.split([gradient.numel() for gradient in gradients])
        for gradient, mean in zip(gradients, means, strict=True):
            gradient.copy_(mean.view(gradient.shape))

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "detector": self.detector.state_dict(),
            "averaged": self.averaged.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self._optimisers],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.detector.load_state_dict(state["detector"])
        self.averaged.load_state_dict(state["averaged"])
        for optimiser, own in zip(self._optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(own)


def _tensors(model: nn.Module) -> list[Tensor]:
    return [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]


def _freeze(detector: Detector, recipe: Recipe) -> None:
    backbone = detector.train().backbone
    for part in (backbone.stem, *backbone.stages[: recipe.frozen_stages]):
        part.requires_grad_(False).eval()
    if recipe.frozen_backbone_norms:
        backbone.eval()


def _has_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
