"""The names by which TensorRT matches an exported node to its plugin."""

DOMAIN = "skewbox"
PLUGIN_VERSION = "1"
