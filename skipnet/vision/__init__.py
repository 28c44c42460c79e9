"""Prunes and quantises a pretrained CNN into a smaller, faster ONNX file."""

from skipnet.extras import require

require("vision")
