"""The two papers' blocks. Their statistics over a whole map are kept out of half precision."""

import torch
from torch import Tensor


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
