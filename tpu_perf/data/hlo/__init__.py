"""XLA's protocol buffers as TPUGraphs arrays, with no TensorFlow."""
