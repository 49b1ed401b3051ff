"""The processes of a run: those that share each batch, and the workers that load its crops."""

import contextlib
import multiprocessing
import os
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import cv2
import torch
from torch import distributed
from torch.utils.data import DataLoader, Dataset

from skewbox.model.data.augmentation import Crop, CropSampler
from skewbox.model.errors import SkewboxError
from skewbox.model.host import usable_cores

T = TypeVar("T")

_MOST_WORKERS = 16


def rank_and_count() -> tuple[int, int]:
    if distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def is_leader() -> bool:
    """Says whether this process leads. Only the leader writes to the model folder, or needs it."""
    return rank_and_count()[0] == 0


def from_leader(make: Callable[[], T]) -> T:
    box: list[Any] = [make() if is_leader() else None]
    if distributed.is_initialized():
        distributed.broadcast_object_list(box)
    return box[0]


@contextlib.contextmanager
def torchrun_group() -> Iterator[None]:
    """Joins the other processes, if torchrun started this one."""
    if not distributed.is_torchelastic_launched():
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    local = int(os.environ["LOCAL_WORLD_SIZE"])
    if local == int(os.environ["WORLD_SIZE"]):
        _keep_to_loopback()
    with _group("nccl" if torch.cuda.is_available() else "gloo", local):
        yield


@contextlib.contextmanager
def own_group(count: int, prepare: Callable[[], Callable[[], None]]) -> Iterator[None]:
    """Makes this process the first of `count`. Each other calls `prepare`, then what that gives."""
    if count == 1:
        yield
        return
    spawn = multiprocessing.get_context("spawn")
    _keep_to_loopback()
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "store").as_uri()
        helpers = [
            spawn.Process(target=_help, args=(prepare, store, rank, count), daemon=True)
            for rank in range(1, count)
        ]
        for helper in helpers:
            helper.start()
        try:
            with _group("gloo", count, init_method=store, rank=0, world_size=count):
                yield
        finally:
            for helper in helpers:
                helper.kill()
                helper.join()


def _help(prepare: Callable[[], Callable[[], None]], store: str, rank: int, count: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    work = prepare()
    with _group("gloo", count, init_method=store, rank=rank, world_size=count):
        work()


def _keep_to_loopback() -> None:
    """Keeps the processes on loopback, the first interface.

    By default they would listen publicly.
    """
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[name] = socket.if_nameindex()[0][1]


@contextlib.contextmanager
def _group(backend: str, on_this_machine: int, **membership: Any) -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, usable_cores() // on_this_machine))
    cv2.setNumThreads(1)
    distributed.init_process_group(backend, **membership)
    try:
        yield
    finally:
        distributed.destroy_process_group()
        torch.set_num_threads(threads)


def batch_indices(step: int, batch_size: int) -> range:
    return range(step * batch_size, (step + 1) * batch_size)


def loader_workers(device: torch.device) -> int:
    """Counts the loader's workers: none on a CPU, and for a GPU its share of the other cores."""
    if device.type == "cpu":
        return 0
    share = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(share - 1, _MOST_WORKERS))


def load_batches(
    crops: CropSampler, steps: range, batch_size: int, workers: int
) -> Iterator[list[Crop]]:
    """Yields this process's share of each batch, which is the same with any number of workers."""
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
        """Makes a batch. An error is returned, since the loader would bury it in a traceback."""
        indices = batch_indices(step, self.batch_size)[self.rank :: self.processes]
        try:
            return [self.crops[index] for index in indices]
        except SkewboxError as error:
            return error


def _unchanged(batch: object) -> object:
    return batch


def _use_one_thread(worker: int) -> None:
    cv2.setNumThreads(1)
