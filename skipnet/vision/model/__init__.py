"""The ResNet, its quantisation parameters, and the files that hold them."""
