"""Which files belong to an image, by their names."""

import functools
import os
import re
import time
from collections import defaultdict
from pathlib import Path

# Each kind of sidecar, as the ending that GDAL knows it by.
WORLD, PRJ, RPB, RPC_TEXT, AUX = ".wld", ".prj", ".RPB", "_RPC.TXT", ".aux.xml"
OVERVIEWS, MASK, VENDOR = ".ovr", ".msk", ".IMD"

_WORLD_ENDINGS = {
    ".tif": "tfw tifw tiffw",
    ".tiff": "tfw tifw tiffw",
    ".jpg": "jgw jpw jpgw jpegw",
    ".jpeg": "jgw jpw jpgw jpegw",
    ".png": "pgw pngw",
    ".bmp": "bpw bmpw",
    ".jp2": "j2w jp2w",
    ".webp": "wpw webpw",
    ".ntf": "nfw",
    ".nitf": "nfw",
}
_ANY_WORLD = "|".join(" ".join(["wld", *_WORLD_ENDINGS.values()]).split())
_SIDECAR = re.compile(
    rf"(.+?)(\.({_ANY_WORLD})|\.prj|\.rpb|[._]rpc\.txt|\.aux\.xml|\.ovr|\.msk|\.imd)",
    re.IGNORECASE | re.DOTALL | re.ASCII,
)
_KINDS = {".rpb": RPB, "_rpc.txt": RPC_TEXT, ".rpc.txt": RPC_TEXT, ".imd": VENDOR}
# A folder's time is too coarse to show a change that follows another closely.
_SETTLED_NANOSECONDS = 2e9


def split_sidecar(name: str) -> tuple[str, str] | None:
    """The lower-case name or stem of the image that a sidecar belongs to, and its kind."""
    if not (match := _SIDECAR.fullmatch(name)):
        return None
    ending = match[2].lower()
    return match[1].lower(), WORLD if match[3] else _KINDS.get(ending, ending)


def sidecars_beside(image: Path) -> dict[str, Path]:
    """By kind."""
    if not os.access(image.parent, os.R_OK):
        return {}
    changed = image.parent.stat().st_mtime_ns
    settled = time.time_ns() - changed > _SETTLED_NANOSECONDS
    index = (_index if settled else _index.__wrapped__)(image.parent, changed)
    # Another image may share the stem: a.jgw places the preview a.jpg, and not a.tif.
    worlds = ["wld", *_WORLD_ENDINGS.get(image.suffix.lower(), "").split()]
    found = [
        (kind, name)
        for kind, name in index.get(image.stem.lower(), ())
        if kind not in (AUX, OVERVIEWS, MASK)
        and (kind != WORLD or name.rpartition(".")[2].lower() in worlds)
    ]
    found += index.get(image.name.lower(), ())
    # The last of a kind wins.
    found.sort(key=lambda item: (item[1].startswith(image.stem), not item[1].endswith(WORLD)))
    return {kind: image.with_name(name) for kind, name in found}


def likely_sidecars(url: str) -> list[tuple[str, str]]:
    """Kinds and URLs to try, as a server cannot be listed. A signature covers only one file."""
    stem, dot, suffix = url.rpartition(".")
    if "?" in url or "/" in suffix:
        return []
    worlds = [f".{end}" for end in _WORLD_ENDINGS.get(dot + suffix.lower(), "").split()[:1]]
    endings = [(WORLD, ending) for ending in (*worlds, WORLD)] + [(PRJ, PRJ)]
    if suffix.isupper():
        endings = [(kind, case(end)) for kind, end in endings for case in (str.upper, str.lower)]
    endings += [(kind, end) for kind in (RPB, RPC_TEXT) for end in (kind, kind.lower())]
    return [(AUX, url + AUX), *((kind, stem + ending) for kind, ending in endings)]


@functools.lru_cache(maxsize=16)
def _index(folder: Path, changed: int) -> dict[str, list[tuple[str, str]]]:
    """Kept, so that opening each image of a large folder does not list it each time."""
    index = defaultdict(list)
    for name in sorted(os.listdir(folder)):  # noqa: PTH208 - much faster than making paths.
        if parts := split_sidecar(name):
            index[parts[0]].append((parts[1], name))
    return index
