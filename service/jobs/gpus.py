"""Gives each worker on a host a GPU of its own, since replicas all start with one command."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def own_gpu(folder: Path) -> Iterator[None]:
    """Sets CUDA_VISIBLE_DEVICES, unless the user has. Once all are taken, they are shared."""
    gpus, tool = [], shutil.which("nvidia-smi")
    if tool and "CUDA_VISIBLE_DEVICES" not in os.environ:
        command = [tool, "--query-gpu=uuid", "--format=csv,noheader"]
        listed = subprocess.run(command, capture_output=True, text=True).stdout.split()
        gpus = [name for name in listed if name.startswith("GPU-")]
    with ExitStack() as held:
        for place, gpu in enumerate(cycle(gpus if len(gpus) > 1 else [])):
            with suppress(Timeout):
                held.enter_context(FileLock(folder / f"{gpu}-{place}.lock", blocking=False))
                os.environ["CUDA_VISIBLE_DEVICES"] = gpu
                break
        yield
