"""A layout run as commit 703613f stored it, with seeded numbers in place of trained weights."""

import json
import zlib

import numpy as np

from runkit.storage.tensor_file import save_tensors

LOOP = {"seed": 0, "steps": 20, "max_minutes": None, "learning_rate": 0.003, "weight_decay": 0.01}
LOOP |= {"average_decay": 0.99, "validations": 2}
MODEL = {"width": 16, "layer": "attention", "context_rounds": 1, "hops": 0, "graph": "links"}
MODEL |= {"readout": "sum", "shape_features": True, "candidate_frequency": False}
MODEL |= {"hidden_dtype": "float32"}
LAYERS = {"context/input": (189, 16), "context/rounds/0/message": (16, 32), "mix": (32, 16)}
LAYERS |= {"context/rounds/0/own": (16, 16), "context/rounds/0/update": (16, 16)}
LAYERS |= {"input": (209, 32), "head": (16, 16)}
OTHERS = {"context/opcodes": (121, 32), "context/rounds/0/attention": (2, 2, 16)}
OTHERS |= {"head/output": (16,)}


def write_stored_run(folder, data="unknown", simulated=False, **model):
    settings = {"collection": ["layout:xla:default"], "loss": "listmle", "graphs_per_step": 4}
    settings |= {"configs_per_graph": 1024, "reuse": 4, "init_from": None, "folds": None}
    settings |= {"fold": None, "model": MODEL | model, "loop": LOOP}
    description = {"settings": settings, "data": data, "initial_weights": None, "held_out": None}
    manifest = {
        "format": 1,
        "system": "tpu_perf",
        "description": description | {"simulated": simulated},
    }
    folder.mkdir()
    (folder / "run.json").write_text(json.dumps(manifest))
    shapes = OTHERS | {f"{name}/kernel": shape for name, shape in LAYERS.items()}
    shapes |= {f"{name}/bias": shape[1:] for name, shape in LAYERS.items()}
    weights = {"sharpness": np.zeros((), np.float32)}
    for name, shape in shapes.items():
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        weights[f"network/{name}"] = rng.uniform(-0.3, 0.3, shape).astype(np.float32)
    record = {"step": 20, "seconds": 1.0, "loss": 1.0, "validation": {"kendall_tau": 0.1}}
    save_tensors(folder / "best.safetensors", weights, "record", record)
    return folder
