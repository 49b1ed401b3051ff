"""The processes that share each batch: those that torchrun started, or our own on a CPU."""

import contextlib
import multiprocessing
import os
import signal
import socket
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import cv2
import torch
from torch import distributed

from skewbox.model.cores import usable_cores

T = TypeVar("T")


def rank_and_count() -> tuple[int, int]:
    if distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def is_leader() -> bool:
    """Only the leader writes to the model folder, and only it needs to see that folder."""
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
    """The first interface is loopback; by default the processes would listen on a public one."""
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
