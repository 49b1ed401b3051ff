"""Shows GDAL only what has been checked.

A list of drivers does not confine GDAL: it opens sidecars and a VRT's members with any driver. So
it is given a private folder, with links to the checked files and cleaned copies of the XML ones.
"""

import re
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from skewbox.service.scene.errors import UnusableImageError
from skewbox.service.scene.sources import documents
from skewbox.service.scene.sources.files import Files
from skewbox.service.scene.sources.opening import DRIVERS, open_checked
from skewbox.service.scene.sources.sidecars import AUX, MASK, OVERVIEWS, RPB, RPC_TEXT, VENDOR
from skewbox.service.scene.sources.source import Address, shown

_MAX_NESTING = 4


class Stage:
    def __init__(self, files: Files, stack: ExitStack) -> None:
        self._files, self._source, self._stack = files, files.source, stack
        self._members: dict[Address, str] = {}

    def new_folder(self) -> Path:
        temporary = tempfile.TemporaryDirectory(dir=self._source.scratch, prefix="skewbox-")
        return Path(self._stack.enter_context(temporary)).absolute()

    def add(self, address: Address, name: str, depth: int = 0) -> tuple[str, tuple[str, ...]]:
        """The path for GDAL to open, and the drivers that it may use."""
        # GDAL cannot be given a name that is not UTF-8.
        if self._source.trusted and isinstance(address, Path) and str(address).isprintable():
            return str(address), (*DRIVERS, "VRT")
        mosaic = not self._source.uploaded and documents.is_vrt(self._files.head(address, 1024))
        if isinstance(address, str) and not mosaic:
            return self._files.remote.publish(address), DRIVERS
        path = self.new_folder() / "image"
        if isinstance(address, Path) and not mosaic and not depth and not self._source.uploaded:
            path = self._add_airbus_metadata(address, path)
        if mosaic:
            path.write_bytes(self._clean_mosaic(address, name, depth))
        else:
            path.symlink_to(address)
        if isinstance(address, Path):
            self._add_sidecars(address, path)
        return str(path), ("VRT",) if mosaic else DRIVERS

    def _add_sidecars(self, image: Path, staged: Path) -> None:
        for kind, (address, name) in self._files.sidecars(image).items():
            path = Path(f"{staged}{kind}")
            if kind == AUX:
                path.write_bytes(documents.clean_aux(self._files.text(address, name), name))
            elif kind in (OVERVIEWS, MASK):
                path.symlink_to(address)
                open_checked(str(path), replace(self._source, name=name), ("GTiff",)).close()
            elif kind in (RPB, RPC_TEXT, VENDOR):
                path.symlink_to(address)

    def _add_airbus_metadata(self, image: Path, staged: Path) -> Path:
        """GDAL finds a Pléiades or SPOT product's RPCs and bands by the image's own name."""
        match = re.fullmatch(r"IMG_([\w-]+?)(_R\d+C\d+)?", image.stem, re.ASCII)
        if match is None:
            return staged
        for name in (f"DIM_{match[1]}.XML", f"RPC_{match[1]}.XML"):
            if image.with_name(name).is_symlink() or image.with_name(name).exists():
                staged.with_name(name).symlink_to(self._files.admit(image.with_name(name), name))
        return staged.with_name(image.stem)

    def _clean_mosaic(self, address: Address, name: str, depth: int) -> bytes:
        if depth >= _MAX_NESTING:
            raise UnusableImageError(
                f"{self._source.name} includes itself, or nests over {_MAX_NESTING} VRTs deep"
            )
        root = documents.parse_mosaic(self._files.text(address, name), name)
        for element in root.iter("SourceFilename"):
            text = element.text or ""
            member = documents.member_address(text, address, name)
            if member not in self._members:
                member_name = f"{shown(text)}, a member of {self._source.name},"
                self._members[member] = self._add_member(member, member_name, depth + 1)
            element.text, element.attrib = self._members[member], {}
        return documents.serialise(root)

    def _add_member(self, address: Address, name: str, depth: int) -> str:
        self._files.supervisor.proceed()
        path, drivers = self.add(self._files.admit(address, name), name, depth)
        with open_checked(path, replace(self._source, name=name), drivers) as dataset:
            driver = dataset.driver
        # Only a TIFF's first bytes rule out its being read as some other format as well.
        return path if driver in ("GTiff", "VRT") else f"vrt://{path}?if={driver}"
