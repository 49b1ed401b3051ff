"""`skewbox check`."""

from typing import Annotated

from rich.table import Table
from typer import Argument, Exit

from skewbox.service.cli.shared import messages, results


def command(
    model: Annotated[
        str | None, Argument(help="A model folder, or hf://owner/name. Default: the bundled model")
    ] = None,
) -> None:
    """Check and time every installed backend.

    Each is compared with the float32 reference. The exit status is 1 if any fails.

    \b
    Examples:
      skewbox check
      skewbox check my-model
    """
    from skewbox.export.candidates import BACKENDS, GPU_BACKENDS, candidates_for, precisions_of
    from skewbox.export.gpu import gpu_identity
    from skewbox.export.trial import run_trial
    from skewbox.model.card import INT8_TRUNK_FILE, read_card
    from skewbox.service.settings import Settings

    settings = Settings.load(model=model and [model])
    folder = settings.models[0]
    card = read_card(folder)
    messages.print(f"GPU: {gpu_identity() or 'none'}")
    table = Table("Backend", "Result", "Pyramid", "Head", "Tiles/s", box=None, pad_edge=False)
    failed = False
    for backend in BACKENDS:
        # Half precision is very slow on a CPU.
        precisions = [p for p in precisions_of(backend) if p != "fp16" or backend in GPU_BACKENDS]
        candidates = [c for precision in precisions for c in candidates_for(backend, precision)]
        if obstacle := candidates[0].obstacle(card):
            table.add_row(backend, f"skipped: {obstacle}")
            continue
        for candidate in candidates:
            if candidate.precision == "int8":
                if not (folder / INT8_TRUNK_FILE).exists():
                    continue
                if obstacle := candidate.obstacle(card):
                    table.add_row(str(candidate), f"skipped: {obstacle}")
                    continue
            engines = candidate.cache_folder(settings.engine_cache, folder)
            messages.print(f"Checking {candidate}")
            trial = run_trial(candidate, folder, engines)
            if trial.differences is None:
                table.add_row(str(candidate), f"FAILED: {trial.failure}")
                failed = True
            else:
                found = trial.differences.pyramid, trial.differences.head
                gaps = ("" if gap is None else f"{gap:.1e}" for gap in found)
                table.add_row(str(candidate), "passed", *gaps, f"{trial.tiles_per_second:,.1f}")
    results.print(table)
    raise Exit(int(failed))
