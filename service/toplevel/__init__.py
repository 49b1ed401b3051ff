"""Finds ships, aircraft and vehicles in satellite scenes. Installed as `skewbox` itself."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from skewbox.service.library import Detector, Result

__all__ = ["Detector", "Result"]


def __getattr__(name: str) -> Any:
    """Imports a name on first use, since every command passes through this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from skewbox.service import library

    return getattr(library, name)
