"""The module comes from JAX. The messages around it are encoded here, by field number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tpu_perf.data import schema
from tpu_perf.data.hlo.nodes import nodes_of
from tpu_perf.data.hlo.runs import measured_arrays, tuned_modules


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, *values):
    return b"".join(
        varint(number << 3) + varint(value)
        if isinstance(value, int)
        else varint(number << 3 | 2) + varint(len(value)) + value
        for value in values
    )


def run(config, nanoseconds, flags=b""):
    return field(3, config + field(4, field(4, nanoseconds)) + flags)


FAILED, IS_DEFAULT = field(3, 1), field(5, 1)


@pytest.fixture(scope="module")
def module():
    lowered = jax.jit(lambda x, y: jnp.tanh(x @ y)).lower(np.ones((2, 3)), np.ones((3, 5)))
    return lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()


def test_a_bare_module_gives_its_nodes_and_no_measurements(module):
    (tuned,) = tuned_modules(module)
    arrays = nodes_of(tuned.module).arrays
    names = [schema.OPCODE_NAMES[code] for code in arrays["node_opcode"]]
    assert names == ["parameter", "parameter", "dot", "tanh"]
    assert arrays["edge_index"].tolist() == [[2, 0], [2, 1], [3, 2]]
    features = arrays["node_feat"]
    assert features.shape == (4, schema.NODE_FEATURES) and features[:, schema.FLOAT32].all()
    assert features[:, schema.DIMENSIONS][:, :2].tolist() == [[2, 3], [3, 5], [2, 5], [2, 5]]
    assert features[:, schema.IS_ROOT].tolist() == [0, 0, 0, 1]
    assert measured_arrays(tuned) is None


def test_layout_runs_give_padded_rows_without_the_failures(module):
    def layouts(*tensors):
        return field(2, field(1, field(1, field(1, *(field(1, *axes) for axes in tensors)))))

    runs = run(layouts((1, 0), (0, 1)), 2**40 + 1) + run(layouts((1, 0)), 5, FAILED)
    (tuned,) = tuned_modules(field(1, module) + runs + run(layouts((0, 1)), 7) + field(4, 2))
    arrays = measured_arrays(tuned)
    assert arrays["config_runtime"].tolist() == [2**40 + 1, 7]
    assert arrays["node_config_ids"].tolist() == [2]
    assert arrays["node_config_feat"].tolist() == [
        [[1, 0, -1, -1, -1, -1, 0, 1, *[-1] * 10]],
        [[0, 1, *[-1] * 16]],
    ]


def test_tile_runs_give_their_bounds_and_the_default_tiles_time(module):
    def output_tile(*bounds):
        return field(1, field(1, field(2, *bounds)))

    kernel = field(1, module) + run(output_tile(2, 3), 10) + run(output_tile(4), 20, IS_DEFAULT)
    _, arrays = map(measured_arrays, tuned_modules(field(1, kernel, kernel)))
    assert arrays["config_feat"][0].tolist() == [*[0] * 8, 2, 3, 0, 0, 0, 0, 5, 6, *[0] * 8]
    assert arrays["config_runtime"].tolist() == [10, 20]
    assert arrays["config_runtime_normalizers"].tolist() == [20, 20]


def test_other_bytes_hold_no_module(module):
    for data in (b"", b"HloModule text", module[:100]):
        assert tuned_modules(data) == []
