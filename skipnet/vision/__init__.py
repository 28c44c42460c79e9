"""Prunes and quantises a pretrained ResNet into a smaller, faster ONNX file."""
