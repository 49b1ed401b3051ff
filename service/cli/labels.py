"""Reading a labelled folder for a command, and telling the user what it holds."""

from collections import Counter
from pathlib import Path

from rich.table import Table

from skewbox.model.card import COMMON_CLASS_SIZE
from skewbox.model.data.dota import LabelFile, is_dota_folder, read_dota_folder
from skewbox.service.cli.shared import messages, results
from skewbox.service.learning.evaluation import Evaluation


def read_split(data: Path, split: str) -> dict[Path, LabelFile]:
    """Reads `data`, or its subfolder `split` where it has one."""
    folder = data / split if is_dota_folder(data / split) else data
    labels = read_dota_folder(folder)
    counts = Counter(name for own in labels.values() for name in own.names)
    listed = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
    messages.print(f"{folder}: {len(labels):,} images with {listed or 'no objects'}")
    if dropped := [place for own in labels.values() for place in own.dropped]:
        messages.print(f"Dropped {len(dropped)} boxes of no area: {', '.join(dropped)}")
    return labels


def print_scores(evaluation: Evaluation) -> None:
    accuracy, common = evaluation.accuracy, evaluation.common_classes
    table = Table("Class", box=None, pad_edge=False)
    for heading in ("Objects", "AP50"):
        table.add_column(heading, justify="right")
    for name, ranking in evaluation.rankings.items():
        marked = f"{name} *" if name in common else name
        table.add_row(marked, f"{ranking.object_count:,}", f"{accuracy.ap50[name]:.2f}")
    table.add_row(f"mAP50, all {len(accuracy.ap50)} classes", "", f"{accuracy.map50:.2f}")
    if common:
        table.add_row(f"mAP50, {len(common)} common classes", "", f"{accuracy.common_map50:.2f}")
    results.print(table)
    if common:
        results.print(
            f"* common: at least {COMMON_CLASS_SIZE:,} objects in the model's training data"
        )
