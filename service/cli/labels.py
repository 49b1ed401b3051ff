"""The options for labelled data, and the table of scores, which `train` and `eval` share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.table import Table
from typer import Option

from skewbox.model.card import COMMON_CLASS_SIZE
from skewbox.service.cli.shared import results

if TYPE_CHECKING:
    from skewbox.service.learning.evaluation import Evaluation

DATA_HELP = (
    "Labelled images: DOTA, DIOR-R, HRSC2016, YOLO-OBB, COCO, or GeoTIFFs with GeoJSON or a "
    "GeoPackage. A folder, or the one file that labels it"
)
Data = Annotated[Path, Option(help=DATA_HELP)]
ClassField = Annotated[
    str | None, Option(help="For GIS labels: the attribute that holds the class. Default: found")
]
ClassName = Annotated[str | None, Option(help="For GIS labels: one class for every object")]


def print_scores(evaluation: "Evaluation") -> None:
    scores, common = evaluation.scores, evaluation.common_classes
    table = Table("Class", box=None, pad_edge=False)
    for heading in ("Objects", "AP50", "AP50 VOC07", "AP50:95"):
        table.add_column(heading, justify="right")

    def add(name: str, count: str, *values: float | None) -> None:
        table.add_row(name, count, *(f"{value:.2f}" for value in values))

    for name, ranking in evaluation.rankings.items():
        values = scores.ap50[name], scores.ap50_voc07[name], scores.ap50_95[name]
        add(f"{name} *" if name in common else name, f"{ranking.object_count:,}", *values)
    add(
        f"mAP, all {len(scores.ap50)} classes",
        "",
        scores.map50,
        scores.map50_voc07,
        scores.map50_95,
    )
    if common:
        add(f"mAP, {len(common)} common classes", "", scores.common_map50)
    results.print(table)
    if common:
        results.print(
            f"* common: at least {COMMON_CLASS_SIZE:,} objects in the model's training data"
        )
