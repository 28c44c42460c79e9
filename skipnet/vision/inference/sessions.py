"""ONNX Runtime sessions that are exact on any CPU, and share its cores."""

import functools
import os

import numpy as np
import onnx.parser
import onnxruntime

PROVIDERS = ["CPUExecutionProvider"]
_PROBE = """<ir_version: 10, opset_import: ["" : 21]>
probe (uint8[1, 4] x, int8[4, 1] w) => (int32[1, 1] y) { y = MatMulInteger(x, w) }"""


def open_session(file: str | bytes, profile: str = "") -> onnxruntime.InferenceSession:
    """Of an ONNX file's path or contents, on the CPU. `profile` begins the path of a profile."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = bool(profile), profile
    # Its default counts the machine's cores, also those that this process may not use.
    usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    options.intra_op_num_threads = len(usable)
    # Idle threads would otherwise spin, and starve those that decode images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if _int8_saturates():
        # For files of earlier releases: it makes weights beyond 64 unsigned, and leaves others.
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(file, options, providers=PROVIDERS)


@functools.cache
def _int8_saturates() -> bool:
    """Without VNNI, x86 adds pairs of products in 16 bits."""
    probe, options = onnx.parser.parse_model(_PROBE), onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(probe.SerializeToString(), options, providers=PROVIDERS)
    largest = {"x": np.full((1, 4), 255, np.uint8), "w": np.full((4, 1), 127, np.int8)}
    return session.run(None, largest)[0].item() != 4 * 255 * 127
