"""Fixed-point weights and activations: grids, calibration, bit widths and integer inference."""
