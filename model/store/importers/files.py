"""Recognises a file of weights by its content, and reads a checkpoint without running its code."""

import pickle
import pickletools
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, Literal

from skewbox.model.errors import ModelError

_ZIP, _PICKLE, _PROTOBUF = b"PK", b"\x80", b"\x08"
# Before the content, torch's older format has a magic number, a version and notes on the machine.
_LEGACY_PICKLES = 4
_PYTHON_3_NAMES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


def recognise(path: Path) -> Literal["onnx", "checkpoint"]:
    if not path.is_file():
        raise ModelError(f"{path} is not a file; name a .pth checkpoint or an .onnx export")
    with path.open("rb") as file:
        start = file.read(2)
    if start.startswith(_PROTOBUF):
        return "onnx"
    if not start.startswith((_ZIP, _PICKLE)):
        raise ModelError(
            f"{path} is neither an MMRotate checkpoint nor a YOLO-OBB ONNX file; if it was "
            "downloaded, check that it is the weights and not a web page or a Git LFS pointer"
        )
    if any(name.startswith("ultralytics.") for name in _named_code(path)):
        raise ModelError(
            f"{path} is an Ultralytics checkpoint, which only its own code can read; run "
            f"'yolo export model={path.name} format=onnx', and import the .onnx file"
        )
    return "checkpoint"


class _Inert(list[Any]):
    """Stands in for a class or function that a checkpoint names, and does nothing."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _InertMapping:
    """The same for a kind of dictionary, since the loader fills only the standard ones."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict(*(given for given in arguments[:1] if isinstance(given, dict)))


def read_checkpoint(path: Path) -> Any:
    """Tensors and plain values. Logs, arrays and other objects come back as empty stand-ins."""
    import torch

    # torch's own short list of safe names takes precedence over these.
    stand_ins: list[Any] = [
        (_InertMapping if name.lower().endswith("dict") else _Inert, name)
        for name in _named_code(path)
    ]
    try:
        with (
            torch.serialization.safe_globals(stand_ins),
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ModelError(
            f"{path} cannot be read without running code from it; where it is trusted, load it "
            "and torch.save only its state_dict and meta"
        ) from None
    except Exception:  # noqa: BLE001 - damage can surface as nearly any error.
        raise _damaged(path) from None


def _named_code(path: Path) -> set[str]:
    """The classes and functions that its pickles name, found without unpickling them."""
    try:
        with path.open("rb") as file:
            if file.peek(2).startswith(_PICKLE):
                return set().union(*(_names_in(file) for _ in range(_LEGACY_PICKLES)))
            archive = zipfile.ZipFile(file)
            member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            return _names_in(archive.open(member))
    except (ValueError, EOFError, StopIteration, zipfile.BadZipFile):
        raise _damaged(path) from None


def _names_in(file: IO[bytes]) -> set[str]:
    names = (
        str(text).split(" ") for op, text, _ in pickletools.genops(file) if op.name == "GLOBAL"
    )
    return {f"{_PYTHON_3_NAMES.get(module, module)}.{name}" for module, name in names}


def _damaged(path: Path) -> ModelError:
    return ModelError(f"{path} is cut short, damaged or not a PyTorch checkpoint; fetch it again")
