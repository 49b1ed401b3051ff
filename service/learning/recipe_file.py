"""A recipe file: the data sets and options of one training run, or of several in a row."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from skewbox.model.config import DetectorConfig, Record
from skewbox.model.data.labels import read_yaml
from skewbox.model.data.reading import Positive, Range, Reading, SetOptions
from skewbox.model.errors import DataError
from skewbox.model.training.schedule import Choices
from skewbox.service.learning.cards import ModelChoices
from skewbox.service.learning.training import DataSource, NewRun
from skewbox.service.learning.yaml_files import validated


class Stage(Record):
    """One run. A field means what the option of `skewbox train` with its name does."""

    # By each set's path.
    data: dict[str, SetOptions] = Field(min_length=1)
    preset: str | None = None
    # Fields of `DetectorConfig`.
    detector: dict[str, Any] = Field(default_factory=dict)
    only_data_classes: bool = False
    epochs: Positive | None = None
    steps: int | None = Field(None, ge=1)
    batch_size: int | None = Field(None, ge=1)
    learning_rate: Positive | None = None
    seed: int = Field(0, ge=0)
    credit: str | None = None
    licence: str | None = None
    gsd_range: Range | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both")
        DetectorConfig.model_validate(self.detector)
        return self

    def sources(self, root: Path) -> list[DataSource]:
        return [DataSource(root / path, options) for path, options in self.data.items()]

    def new_run(self, init: Path | None) -> NewRun:
        model = self.model_dump(include={"preset", "only_data_classes", "credit", "licence"})
        schedule = self.model_dump(include={"epochs", "steps", "batch_size", "learning_rate"})
        return NewRun(
            model=ModelChoices(init=init, changes=self.detector, gsd_range=self.gsd_range, **model),
            schedule=Choices(**schedule),
            reading=Reading(),
            seed=self.seed,
        )


def read_stages(path: Path) -> list[Stage]:
    """Each entry of `stages` changes the file's other fields. It may name just part of a set."""
    if not path.is_file():
        raise DataError(f"{path} is not a file; --recipe needs a YAML file")
    shared = read_yaml(path)
    stages = shared.pop("stages", [{}]) if isinstance(shared, dict) else None
    if not (stages and isinstance(stages, list) and all(isinstance(s, dict) for s in stages)):
        raise DataError(f"{path} should hold options by name, and any stages as a list of them")
    return [validated(Stage, _overlaid(shared, stage), path) for stage in stages]


def _overlaid(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {name: _overlaid(base.get(name), value) for name, value in changes.items()}
