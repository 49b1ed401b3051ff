"""Batches of crops, made ahead by worker processes where the cores are free for that."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from skewbox.model.cores import usable_cores
from skewbox.model.data.crops import Crop, CropSampler
from skewbox.model.errors import SkewboxError
from skewbox.model.training.processes import rank_and_count

_MOST_WORKERS = 16


def batch_indices(step: int, batch_size: int) -> range:
    return range(step * batch_size, (step + 1) * batch_size)


def loader_workers(device: torch.device) -> int:
    """None on a CPU, whose cores all train. Each GPU gets its share of them, less its own one."""
    if device.type == "cpu":
        return 0
    share = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(share - 1, _MOST_WORKERS))


def load_batches(
    crops: CropSampler, steps: range, batch_size: int, workers: int
) -> Iterator[list[Crop]]:
    """This process's share of each step's batch. It is the same with any number of workers."""
    loader: DataLoader = DataLoader(
        _Batches(crops, batch_size, *rank_and_count()),
        batch_size=None,
        sampler=steps,
        num_workers=workers,
        collate_fn=_unchanged,
        worker_init_fn=_use_one_thread,
        # A forked worker would inherit CUDA's and GDAL's state.
        multiprocessing_context="spawn" if workers else None,
    )
    for batch in loader:
        if isinstance(batch, SkewboxError):
            raise batch
        yield batch


@dataclass
class _Batches(Dataset):
    crops: CropSampler
    batch_size: int
    rank: int
    processes: int

    def __getitem__(self, step: int) -> list[Crop] | SkewboxError:
        """An error is returned, since the loader would bury its message in a traceback."""
        indices = batch_indices(step, self.batch_size)[self.rank :: self.processes]
        try:
            return [self.crops[index] for index in indices]
        except SkewboxError as error:
            return error


def _unchanged(batch: object) -> object:
    return batch


def _use_one_thread(worker: int) -> None:
    cv2.setNumThreads(1)
