"""Pretrained CNNs, from checkpoints and from ONNX files."""
