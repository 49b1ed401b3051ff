"""What the exporter, the engine builder and the runtimes must agree on."""

from skewbox.model.store.card import ModelCard

# TensorRT matches an exported node to its plugin by these and by the node's type.
DOMAIN = "skewbox"
PLUGIN_VERSION = "1"

TRUNK_OUTPUTS = ("pyramid", "proposals", "proposal_scores")
HEAD_OUTPUTS = ("boxes", "class_scores")
ENGINE_FILES = ("trunk.plan", "head.plan")


def gpu_batch_size(card: ModelCard) -> int:
    """A power of two: 16 for nano and 4 for the papers' models, which is a few gigabytes."""
    return min(16, 1 << max(0, (1024 // card.network.channels).bit_length() - 1))
