"""Facts of the TPUGraphs format: opcodes, feature columns and array widths."""

import numpy as np

NODE_FEATURES = 140
TILE_FEATURES = 24
MAX_RANK = 6
PORTS = 3
"""A layout config covers a node's output, first operand and second operand."""
PORT_NAMES = "output", "first operand", "second operand"
LAYOUT_SLOTS = PORTS * MAX_RANK

LANES = 128
SUBLANES = 8
"""A TPU pads a tensor's most minor axis to a multiple of 128, and the next to a multiple of 8."""

# Columns of node_feat.
IS_ROOT = 0
ELEMENT_TYPE = slice(2, 21)
FLOAT32, BFLOAT16 = 13, 15
DIMENSIONS = slice(21, 27)
DIMENSION_SUM, ELEMENTS = 27, 28
PARAMETER_NUMBER = 30
AXES_ATTRIBUTE = slice(31, 37)
WINDOW_SIZE = slice(37, 43)
WINDOW_ELEMENTS = 44
CONV_AXES = slice(93, 107)
CONV_BATCH_AXIS = (105, 93, 99)
CONV_FEATURE_AXIS = (106, 94, 100)
"""By port. For the kernel these two are its input-feature and output-feature axes."""
LAYOUT = slice(134, 140)

ELEMENT_BYTES = np.array([0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 2, 8, 16, 0, 0, 0], np.float32)

OPCODE_NAMES = """
    unknown abs add add-dependency after-all all-reduce all-to-all atan2 batch-norm-grad
    batch-norm-inference batch-norm-training bitcast bitcast-convert broadcast call ceil cholesky
    clamp collective-permute count-leading-zeros compare complex concatenate conditional constant
    convert convolution copy copy-done copy-start cosine custom-call divide domain dot dynamic-slice
    dynamic-update-slice exponential exponential-minus-one fft floor fusion gather
    get-dimension-size set-dimension-size get-tuple-element imag infeed iota is-finite log
    log-plus-one and not or xor map maximum minimum multiply negate outfeed pad parameter
    partition-id popcnt power real recv recv-done reduce reduce-precision reduce-window remainder
    replica-id reshape reverse rng rng-get-and-update-state rng-bit-generator round-nearest-afz
    rsqrt scatter select select-and-scatter send send-done shift-left shift-right-arithmetic
    shift-right-logical sign sine slice sort sqrt subtract tanh trace transpose triangular-solve
    tuple tuple-select while cbrt all-gather collective-permute-start collective-permute-done
    logistic dynamic-reshape all-reduce-start all-reduce-done reduce-scatter all-gather-start
    all-gather-done opt-barrier async-start async-update async-done round-nearest-even
    stochastic-convert tan
""".split()  # noqa: SIM905
OPCODE = {name: number for number, name in enumerate(OPCODE_NAMES)}
