"""Backend validation: builds a backend and compares it with the float32 reference.

It runs in a process of its own, where a crash harms nothing else, on a seeded, generated batch.
"""

import shutil
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from filelock import FileLock

from skewbox.export.backends import BackendSpec
from skewbox.export.names import ENGINE_FILES
from skewbox.export.runtimes.base import Runtime, TileResult, TrunkOutputs, TwoStageRuntime
from skewbox.export.runtimes.yolo import YoloRuntime
from skewbox.model.config import Precision, Record
from skewbox.model.files import replacing
from skewbox.model.structures.boxes import Floats, Pixels, canonical, corners
from skewbox.model.structures.iou import iou_matrix

# Of the root-mean-square difference, relative to the reference's own size.
TOLERANCES: dict[Precision, float] = {"fp32": 1e-3, "fp16": 3e-2, "int8": 0.2}
_MIN_MATCHED = 0.8
_ROIS, _PROPOSALS_COMPARED, _BOXES_COMPARED = 200, 20, 100

TIME_LIMIT_SECONDS = 30 * 60
_REPORT_FILE = "trial.json"


class Differences(Record):
    # A graph of one stage has only a head.
    pyramid: float | None = None
    proposals: float | None = None
    head: float
    # The share of the best boxes that the whole batched path and the separate stages agree on.
    matched: float

    def fault(self, precision: Precision) -> str | None:
        # A foreign graph may be half precision inside, whatever it takes and gives.
        tolerance = TOLERANCES["fp16" if self.pyramid is None else precision]
        for name in ("pyramid", "proposals", "head"):
            gap = getattr(self, name)
            # Written so that NaN fails.
            if gap is not None and not gap <= tolerance:
                return f"its {name} values differ from the reference by {gap:.2%}"
        if self.matched < _MIN_MATCHED:
            return f"its batched path finds only {self.matched:.0%} of the boxes that it should"
        return None


def generated_tiles(count: int, height: int, width: int) -> Pixels:
    """Rectangles with a dark band, on mottled ground, which a detector takes for cars and boats."""
    rng = np.random.default_rng(0)
    ground = rng.integers(70, 85, (count, height // 32, width // 32, 3), dtype=np.uint8)
    tiles = ground.repeat(32, axis=1).repeat(32, axis=2) + rng.integers(
        0, 12, (count, height, width, 3), dtype=np.uint8
    )
    along, across = np.meshgrid(np.linspace(0, 1, 96), np.linspace(0, 1, 48))
    for tile in tiles:
        boxes = rng.uniform(
            [0, 0, 18, 8, 0], [width, height, 36, 13, np.pi], (height * width // 1500, 5)
        )
        for first, second, _, last in corners(boxes):
            points = (
                first + along[..., None] * (second - first) + across[..., None] * (last - first)
            )
            x, y = points.clip(0, [width - 1, height - 1]).astype(int).T
            tile[y, x] = rng.integers(120, 216) + rng.integers(0, 40, 3)
            tile[y[22:36, 5:-5], x[22:36, 5:-5]] = 30
    return tiles


def compare(runtime: Runtime, reference: Runtime) -> Differences:
    """The worst differences over the largest tile shape and a small oblong one."""
    if isinstance(runtime, YoloRuntime) and isinstance(reference, YoloRuntime):
        return _compare_yolo(runtime, reference)
    assert isinstance(runtime, TwoStageRuntime) and isinstance(reference, TwoStageRuntime)
    sides = sorted(runtime.card.tile_sides)
    shapes = (sides[-1], sides[-1]), (sides[0], sides[len(sides) // 2])
    batches = (generated_tiles(min(2, runtime.batch_size), *shape) for shape in shapes)
    pyramid, proposals, head, matched = np.transpose(
        [_compare_on(t, runtime, reference) for t in batches]
    )
    return Differences(
        pyramid=pyramid.max(), proposals=proposals.max(), head=head.max(), matched=matched.min()
    )


def _compare_yolo(runtime: YoloRuntime, reference: YoloRuntime) -> Differences:
    """Compares two YOLO runtimes' best scores in order of size, since near ties change places."""
    side = max(runtime.card.tile_sides)
    tiles = generated_tiles(1, side, side)
    scores = [
        np.sort(own.run_graph(tiles)[0].scores)[-_BOXES_COMPARED:] for own in (runtime, reference)
    ]
    # On a scale of 0 to 1, since every score may be tiny.
    gap = float(np.sqrt(np.mean((scores[0] - scores[1]) ** 2)))
    matched = _matched_share(runtime.detect(tiles), reference.detect(tiles))
    return Differences(head=gap, matched=matched)


def _compare_on(tiles: Pixels, runtime: TwoStageRuntime, reference: TwoStageRuntime) -> list[float]:
    trunk, expected = runtime.run_trunk(tiles), reference.run_trunk(tiles)
    shape = np.array(tiles.shape[1:3], np.int64)
    rng = np.random.default_rng(1)
    count = len(tiles) * min(_ROIS, runtime.card.network.selection.max_proposals)
    sides = np.exp(rng.uniform(2, 6, (count, 1))) * [1, 0.4]
    boxes = canonical(
        np.column_stack([rng.random((count, 2)) * shape[::-1], sides, rng.uniform(-1, 1, count)])
    )
    rois = boxes.astype(np.float32).reshape(len(tiles), -1, 5)

    def head_values(own: TwoStageRuntime, pyramid: Floats) -> tuple[Floats, Floats]:
        refined, scores = own.run_head(pyramid, rois, shape)
        return _shapes(refined, rois) - _shapes(rois, rois), np.sqrt(scores)

    heads = zip(
        head_values(runtime, trunk.pyramid), head_values(reference, expected.pyramid), strict=True
    )
    staged = TwoStageRuntime.detect(runtime, tiles)
    # An int8 trunk gives only as many proposals as score.
    count = trunk.scores.shape[2]
    expected = TrunkOutputs(expected.pyramid, *(own[:, :, :count] for own in expected[1:]))
    return [
        _difference(trunk.pyramid, expected.pyramid),
        float(np.max([_difference(trunk.scores, expected.scores), _proposal_gap(trunk, expected)])),
        float(np.max([_difference(*pair) for pair in heads])),
        _matched_share(runtime.detect(tiles), staged),
    ]


def _shapes(boxes: Floats, frames: Floats) -> Floats:
    """Describes boxes in units of `frames`, by numbers that do not jump as angles wrap."""
    cx, cy, w, h, angle = np.moveaxis(boxes, -1, 0)
    values = [cx, cy, w + h, (w - h) * np.cos(2 * angle), (w - h) * np.sin(2 * angle)]
    return np.stack(values, axis=-1) / frames[..., 2:3]


def _proposal_gap(trunk: TrunkOutputs, expected: TrunkOutputs) -> float:
    """Compares each of the best proposals with its nearest, since near ties change places."""
    gaps = []
    for own, wanted in zip(trunk.proposals, expected.proposals, strict=True):
        best = wanted[:, :_PROPOSALS_COMPARED].reshape(-1, 1, 5)
        near = own[:, : 4 * _PROPOSALS_COMPARED].reshape(1, -1, 5)
        gaps.extend(np.abs(_shapes(near, best) - _shapes(best, best)).max(axis=2).min(axis=1))
    return float(np.quantile(gaps, 0.9))


def _difference(values: Floats, expected: Floats) -> float:
    gap = values.astype(np.float32) - expected
    return float(np.sqrt(np.mean(gap**2) / max(float(np.mean(expected**2)), 1e-12)))


def _matched_share(results: list[TileResult], expected: list[TileResult]) -> float:
    """Looks each way, so that both missing and extra boxes count."""
    hits = []
    for pair in zip(results, expected, strict=True):
        for own, other in (pair, pair[::-1]):
            ious = iou_matrix(own.detections.boxes[:_BOXES_COMPARED], other.detections.boxes)
            hits.extend(ious.max(axis=1, initial=0) > 0.8)
    return float(np.mean(hits)) if hits else 1.0


def tiles_per_second(runtime: Runtime, tiles: Pixels, seconds: float = 2.0) -> float:
    """Times a runtime from host memory to final boxes, with every stream busy on `tiles`."""
    runtime.detect(tiles)
    started = time.perf_counter()

    def keep_busy(stream: int) -> int:
        done = 0
        while not done or time.perf_counter() - started < seconds:
            done += len(runtime.detect(tiles))
        return done

    with ThreadPoolExecutor(runtime.streams) as pool:
        total = sum(pool.map(keep_busy, range(runtime.streams)))
    return total / (time.perf_counter() - started)


class Validation(Record):
    failure: str | None = None
    differences: Differences | None = None
    tiles_per_second: float | None = None


def has_passed(engines: Path) -> bool:
    """Says whether a backend passed. Only then does it leave its report and engines behind."""
    report = engines / _REPORT_FILE
    return report.is_file() and Validation.model_validate_json(report.read_bytes()).failure is None


def validate_backend(spec: BackendSpec, model: Path, engines: Path) -> Validation:
    engines.parent.mkdir(parents=True, exist_ok=True)
    report = engines / _REPORT_FILE
    command = [
        sys.executable,
        "-P",
        "-m",
        __name__,
        spec.model_dump_json(),
        str(model),
        str(engines),
    ]
    # One at a time on a GPU, or builds would disturb each other's timings.
    with FileLock(engines.parent / "trial.lock"):
        engines.mkdir(exist_ok=True)
        report.unlink(missing_ok=True)
        try:
            # Standard output may be carrying GeoJSON.
            status = subprocess.run(command, stdout=2, timeout=TIME_LIMIT_SECONDS).returncode
            validation = Validation(failure=f"its process crashed, with status {status}")
        except subprocess.TimeoutExpired:
            validation = Validation(
                failure=f"it had not finished after {TIME_LIMIT_SECONDS // 60} minutes"
            )
        if report.is_file():
            validation = Validation.model_validate_json(report.read_bytes())
        if validation.failure:
            shutil.rmtree(engines)
    return validation


def _try(spec: BackendSpec, model: Path, engines: Path) -> Validation:
    if spec.backend == "tensorrt" and not all((engines / name).is_file() for name in ENGINE_FILES):
        from skewbox.export.tensorrt.builder import build_engines
        from skewbox.export.tensorrt.plugins import register_plugins

        if spec.plugins:
            register_plugins()
        build_engines(model, spec.precision, engines, engines.parent / "timing.cache")
    runtime = spec.open(model, engines)
    reference = BackendSpec(backend="onnxruntime", precision="fp32").open(model, engines)
    differences = compare(runtime, reference)
    if fault := differences.fault(spec.precision):
        return Validation(failure=fault)
    side = max(runtime.card.tile_sides)
    speed = tiles_per_second(runtime, generated_tiles(runtime.batch_size, side, side))
    return Validation(differences=differences, tiles_per_second=speed)


def _main(spec: str, model: str, engines: str) -> None:
    try:
        validation = _try(BackendSpec.model_validate_json(spec), Path(model), Path(engines))
    except Exception as error:  # noqa: BLE001 - whatever went wrong, the verdict is the same.
        traceback.print_exc()
        validation = Validation(failure=(str(error) or repr(error)).splitlines()[0])
    with replacing(Path(engines, _REPORT_FILE)) as path:
        path.write_text(validation.model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    _main(*sys.argv[1:])
