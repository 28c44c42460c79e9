"""Fixed-point weights and activations: calibration, bit widths and integer inference."""
