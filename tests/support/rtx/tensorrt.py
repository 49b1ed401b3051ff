"""With this folder on the path, `import tensorrt` gives TensorRT-RTX, which needs no GPU."""

import sys

import tensorrt_rtx

sys.modules[__name__] = tensorrt_rtx
