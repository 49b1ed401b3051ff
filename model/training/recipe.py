"""How a preset trains. The defaults are Oriented R-CNN's own."""

from typing import Literal

from skewbox.model.config import Record
from skewbox.model.data.crops import Augmentation
from skewbox.model.training.roi_targets import RoiSampling


class Recipe(Record):
    # An epoch shows as many pixels as the data holds.
    epochs: float = 12
    batch_size: int = 2
    augmentation: Augmentation = Augmentation()

    optimiser: Literal["sgd", "muon"] = "sgd"
    learning_rate: float = 0.005
    weight_decay: float = 1e-4
    warmup_steps: int = 500
    decay: Literal["steps", "linear"] = "steps"
    max_gradient_norm: float = 35.0
    # The share of the run that the saved weights are averaged over.
    averaged_share: float = 0.0

    # The stem never trains, and nor do this many stages after it.
    frozen_stages: int = 1
    frozen_backbone_norms: bool = True
    # Every norm of the network keeps its statistics.
    frozen_norms: bool = False

    # Assigns anchors by how well their proposals fit, and makes scores and box losses follow IoU.
    overlap_aware: bool = False
    proposals_per_level: int = 2000
    proposal_max_iou: float = 0.8
    rois: RoiSampling = RoiSampling()


_NANO = Recipe(
    epochs=40,
    batch_size=16,
    augmentation=Augmentation(
        scales=(0.32, 2.3),
        rotation_rate=0.4,
        split_rate=0.6,
        focus_rate=0.75,
        colour_rate=0.7,
        grey_rate=0.25,
        hue_rate=0.12,
        blur_rate=0.1,
        tone_rate=0.25,
        noise_rate=0.06,
        cloud_rate=0.03,
    ),
    optimiser="muon",
    learning_rate=0.002,
    weight_decay=0.05,
    warmup_steps=100,
    decay="linear",
    max_gradient_norm=10.0,
    averaged_share=0.02,
    frozen_stages=0,
    frozen_backbone_norms=False,
    overlap_aware=True,
    proposals_per_level=250,
    proposal_max_iou=0.6,
    rois=RoiSampling(
        count=96, positive_share=0.5, positive_iou=0.35, jitter=0.1, prefer_informative=True
    ),
)

RECIPES = {"orcnn-r50": Recipe(), "eupea-r50": Recipe(), "ad3i-r50": Recipe(), "nano": _NANO}
