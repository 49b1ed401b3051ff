"""Names that the exporter, the engine builder and the runtimes must agree on."""

# TensorRT matches an exported node to its plugin by these and by the node's type.
DOMAIN = "skewbox"
PLUGIN_VERSION = "1"

TRUNK_OUTPUTS = ("pyramid", "proposals", "proposal_scores")
HEAD_OUTPUTS = ("boxes", "class_scores")
ENGINE_FILES = ("trunk.plan", "head.plan")
