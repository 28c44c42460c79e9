"""Prunes and quantises a pretrained ResNet into a smaller, faster ONNX file."""

from skipnet.extras import require

require("vision")
