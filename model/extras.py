"""The optional parts of the install, and how to ask for one."""

import shlex
import sys
from importlib.util import find_spec

# The modules that each extra brings.
EXTRAS = {
    "train": (
        "torch",
        "torchvision",
        "timm",
        "safetensors",
        "onnxscript",
        "cv2",
        "tensorboardX",
    ),
    "tensorrt": ("tensorrt", "triton"),
    "cluster": ("dask", "distributed"),
}


def require(extra: str) -> None:
    """Fails now, where the import might come only after hours of work."""
    for module in EXTRAS[extra]:
        if find_spec(module) is None:
            raise ModuleNotFoundError(name=module)


def how_to_install(extra: str) -> str:
    """It names this Python, since the `pip` on the path may be another environment's."""
    command = f"{shlex.quote(sys.executable)} -m pip install '.[{extra}]'"
    return f"install the {extra} extra from skewbox's checkout: {command}"
