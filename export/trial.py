"""Builds and checks a candidate in a process of its own, where a crash harms nothing else."""

import shutil
import subprocess
import sys
import traceback
from pathlib import Path

from filelock import FileLock

from skewbox.export.candidates import Candidate
from skewbox.export.comparison import Differences, compare, generated_tiles, tiles_per_second
from skewbox.export.names import ENGINE_FILES
from skewbox.model.config import Record
from skewbox.model.files import replacing

TIME_LIMIT_SECONDS = 30 * 60
_REPORT_FILE = "trial.json"


class Trial(Record):
    failure: str | None = None
    differences: Differences | None = None
    tiles_per_second: float | None = None


def has_passed(engines: Path) -> bool:
    """Only a trial that passed leaves its report, and its engines, behind."""
    report = engines / _REPORT_FILE
    return report.is_file() and Trial.model_validate_json(report.read_bytes()).failure is None


def run_trial(candidate: Candidate, model: Path, engines: Path) -> Trial:
    engines.parent.mkdir(parents=True, exist_ok=True)
    report = engines / _REPORT_FILE
    command = [
        sys.executable,
        "-P",
        "-m",
        __name__,
        candidate.model_dump_json(),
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
            trial = Trial(failure=f"its process crashed, with status {status}")
        except subprocess.TimeoutExpired:
            trial = Trial(failure=f"it had not finished after {TIME_LIMIT_SECONDS // 60} minutes")
        if report.is_file():
            trial = Trial.model_validate_json(report.read_bytes())
        if trial.failure:
            shutil.rmtree(engines)
    return trial


def _try(candidate: Candidate, model: Path, engines: Path) -> Trial:
    if candidate.backend == "tensorrt" and not all(
        (engines / name).is_file() for name in ENGINE_FILES
    ):
        from skewbox.export.trt.builder import build_engines
        from skewbox.export.trt.plugins import register_plugins

        if candidate.plugins:
            register_plugins()
        build_engines(model, candidate.precision, engines, engines.parent / "timing.cache")
    runtime = candidate.open(model, engines)
    reference = Candidate(backend="onnxruntime", precision="fp32").open(model, engines)
    differences = compare(runtime, reference)
    if fault := differences.fault(candidate.precision):
        return Trial(failure=fault)
    side = max(runtime.card.tile_sides)
    speed = tiles_per_second(runtime, generated_tiles(runtime.batch_size, side, side))
    return Trial(differences=differences, tiles_per_second=speed)


def _main(candidate: str, model: str, engines: str) -> None:
    try:
        trial = _try(Candidate.model_validate_json(candidate), Path(model), Path(engines))
    except Exception as error:  # noqa: BLE001 - whatever went wrong, the verdict is the same.
        traceback.print_exc()
        trial = Trial(failure=(str(error) or repr(error)).splitlines()[0])
    with replacing(Path(engines, _REPORT_FILE)) as path:
        path.write_text(trial.model_dump_json(), encoding="utf-8")


if __name__ == "__main__":
    _main(*sys.argv[1:])
