"""The network, its quantisation parameters, and the files that hold them."""
