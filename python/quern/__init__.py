"""Kernels for block-quantized weights over NumPy arrays and PyTorch tensors, and models that stream text."""

from quern._quern import *  # noqa: F403
from quern._quern import __version__ as __version__
