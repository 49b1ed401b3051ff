"""The optimisers of a recipe, and their learning rate over the run."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from skewbox.model.training.recipe import Recipe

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
