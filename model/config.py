"""The shape of a detector. The defaults are Oriented R-CNN R50 in MMRotate's conventions."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict

BACKBONE_STRIDES = (4, 8, 16, 32)
# No detection is reported below this score.
SCORE_FLOOR = 0.05
# TensorRT's limit. Every backend keeps to it, so that all give the same boxes.
MAX_TOP_K = 3840

DualDomain = Literal["none", "sas", "fas", "full"]
EuPeaVariant = Literal["none", "full", "distance", "correlation", "absolute"]
Precision = Literal["fp32", "fp16", "int8"]
ProposalCoding = Literal["midpoint", "signed-midpoint", "upright"]


class Record(BaseModel):
    """An immutable value that refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class InputScaling(Record):
    """The network sees ``(rgb − mean) / deviation`` of 8-bit pixels."""

    mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    deviation: tuple[float, float, float] = (58.395, 57.12, 57.375)


class Selection(Record):
    """Which proposals and detections survive. None of it affects the weights."""

    proposals_per_level: Annotated[int, AfterValidator(lambda count: min(count, MAX_TOP_K))] = 2000
    min_proposal_score: float = 0.0
    # Midpoint offsets can describe a line, which refinement cannot widen and NMS cannot remove.
    min_proposal_side: float = 0.0
    proposal_max_iou: float = 0.8
    # False compares upright hulls within a level; True compares rotated boxes across levels.
    rotated_proposal_nms: bool = False
    max_proposals: int = 2000
    # A tile is crowded when a cap cut a proposal that scores above this.
    crowded_score: float = 0.5
    # Under 1, this evens out the classes' shares of a box's score. The network is surer which
    # class an object is than people who label new scenes agree.
    share_power: float = 1.0
    # A detection scores proposal_score ** proposal_power * class_score ** class_power.
    proposal_power: float = 0.0
    class_power: float = 1.0
    min_class_score: float = SCORE_FLOOR
    max_iou: float = 0.1
    # The score of a box is multiplied by this when a better box of another class coincides with it.
    second_label_factor: float = 1.0
    # It then bends to stay under this, which leaves low scores and their order as they are.
    second_label_ceiling: float | None = None


class DetectorConfig(Record):
    backbone: str = "resnet50.a1_in1k"
    input_scaling: InputScaling = InputScaling()
    # The side of a training crop, which fixes the scale of DDFI's attention logits.
    training_size: int = 1024

    channels: int = 256
    strides: tuple[int, ...] = (4, 8, 16, 32, 64)
    # Batch norm and ReLU in the pyramid, and one normalised proposal head for each level.
    normalised: bool = False
    # ReLU6 for ReLU. Unbounded, a few values grow a hundredfold, and int8 cannot hold the rest.
    bounded_activations: bool = False
    # Residual blocks on the pyramid's sums, finest first. A light backbone is shallow at the fine
    # strides, where vehicles are found.
    residual_blocks: tuple[int, ...] = ()

    dual_domain: DualDomain = "none"
    dual_domain_strides: tuple[int, ...] = BACKBONE_STRIDES
    filter_grid: tuple[int, int] = (16, 9)
    eupea: EuPeaVariant = "none"
    eupea_strides: tuple[int, ...] = (4, 8, 16, 32, 64)

    proposal_coding: ProposalCoding = "midpoint"
    anchor_scale: float = 8.0
    anchor_ratios: tuple[float, ...] = (0.5, 1.0, 2.0)
    # The finest level's cells each hold this many anchors squared, evenly spread.
    finest_anchor_split: int = 1

    # When set, RoIs read narrower copies of the levels, and a stride-4 one made only for them.
    roi_channels: int | None = None
    roi_size: int = 7
    roi_samples: int = 2
    roi_finest_size: float = 56.0
    roi_pixel_shift: float = 0.5
    # An RoI is pooled over side * roi_growth + roi_padding pixels.
    roi_growth: float = 1.0
    roi_padding: float = 0.0
    head_width: int = 1024
    head_sees_geometry: bool = False

    # Further pairs of proposal and box heads on the same features, each as the indices of the
    # classes that it finds. A class belongs to the last head that has it.
    added_heads: tuple[tuple[int, ...], ...] = ()
    # With added heads, how many of the classes the first one scores.
    first_head_classes: int | None = None

    selection: Selection = Selection()


PRESETS: dict[str, DetectorConfig] = {
    "orcnn-r50": DetectorConfig(),
    "eupea-r50": DetectorConfig(eupea="full"),
    "ad3i-r50": DetectorConfig(dual_domain="full"),
    "nano": DetectorConfig(
        backbone="mobilenetv4_conv_small.e2400_r224_in1k",
        training_size=384,
        channels=64,
        strides=(8, 16, 32),
        normalised=True,
        bounded_activations=True,
        residual_blocks=(1, 2, 2),
        dual_domain="full",
        dual_domain_strides=(32,),
        filter_grid=(8, 5),
        eupea="full",
        eupea_strides=(16, 32),
        proposal_coding="signed-midpoint",
        anchor_scale=3.0,
        anchor_ratios=(1.0,),
        finest_anchor_split=2,
        roi_channels=32,
        roi_samples=1,
        roi_finest_size=24.0,
        roi_pixel_shift=0.0,
        roi_growth=1.25,
        roi_padding=8.0,
        head_width=256,
        head_sees_geometry=True,
        selection=Selection(
            proposals_per_level=2560,
            min_proposal_score=0.17,
            min_proposal_side=2.0,
            proposal_max_iou=0.6,
            rotated_proposal_nms=True,
            max_proposals=6000,
            crowded_score=0.2,
            share_power=0.5,
            proposal_power=0.5,
            class_power=0.5,
            min_class_score=0.02,
            max_iou=0.2,
            second_label_ceiling=0.35,
        ),
    ),
}
