import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from runkit.errors import UserError
from tests.helpers import command
from tpu_perf.api import featurize, featurize_file, read_npz, write_npz
from tpu_perf.data import schema
from tpu_perf.model.per_node.links import find_links
from tpu_perf.model.ports import port_tensors


def test_the_layout_proto_gives_the_official_arrays(tpugraphs, tmp_path):
    proto, out = tpugraphs / "pb/module_tuning_data_layout.pb", tmp_path / "unet.npz"
    printed = command("tpu_perf.featurize", proto, "--out", out, "--json").stdout
    assert json.loads(printed)["files"] == {str(out): {"nodes": 3163, "configs": 112}}
    ours = np.load(out)
    official = np.load(tpugraphs / "official/npz/layout/xla/default/valid/unet_3d.4x4.bf16.npz")
    for key in ("node_feat", "node_opcode", "edge_index", "node_config_ids", "node_splits"):
        np.testing.assert_array_equal(ours[key], official[key], strict=True)

    def rows(file):
        return set(zip(map(bytes, file["node_config_feat"]), file["config_runtime"], strict=True))

    assert rows(ours) <= rows(official)


def test_the_tile_proto_gives_its_15_kernels(tpugraphs, tmp_path):
    assert (
        len(featurize_file(tpugraphs / "pb/op_tuning_data.pb", tmp_path / "k.npz")["files"]) == 15
    )
    for path in tpugraphs.glob("kernels/npz/tile/xla/*/*.npz"):
        np.testing.assert_equal(dict(np.load(tmp_path / "k" / path.name)), dict(np.load(path)))


def network(x, kernel, weight):
    order = "NHWC", "HWIO", "NHWC"
    y = jax.lax.conv_general_dilated(x, kernel, (2, 1), "SAME", dimension_numbers=order)
    return jax.nn.relu(y) @ weight


@pytest.mark.parametrize("form", ["function", "module", "file"])
def test_a_program_keeps_its_shapes_and_links_across_calls(form, tmp_path):
    arguments = [jnp.ones(shape, "bfloat16") for shape in [(2, 8, 8, 3), (3, 5, 3, 7), (7, 9)]]
    module, out = jax.jit(network).lower(*arguments).compiler_ir("hlo"), tmp_path / "a.npz"
    if form == "file":
        (tmp_path / "a.pb").write_bytes(module.as_serialized_hlo_module_proto())
        featurize_file(tmp_path / "a.pb", out)
    else:
        write_npz(out, featurize(module) if form == "module" else featurize(network, *arguments))
    graph, configs = read_npz(out)
    convolution, dot = nodes = graph.options.nodes
    assert [schema.OPCODE_NAMES[code] for code in graph.opcodes[nodes]] == ["convolution", "dot"]
    assert graph.dimensions[dot].tolist() == [2, 4, 8, 9, 0, 0]
    assert graph.features[convolution, [37, 38, 45, 46, schema.BFLOAT16]].tolist() == [
        3,
        5,
        2,
        1,
        1,
    ]
    assert find_links(graph, port_tensors(graph, nodes)).ends.tolist() == [[0, 1]]
    assert len(np.unique(configs.values, axis=0)) == len(configs.values) > 90
    assert not configs.labelled


@pytest.mark.parametrize("length", [0, 40_000, -1])
def test_other_files_are_refused(length, tpugraphs, tmp_path):
    whole = (tpugraphs / "pb/op_tuning_data.pb").read_bytes()
    (tmp_path / "a.pb").write_bytes(b"HloModule text" if length < 0 else whole[:length])
    with pytest.raises(UserError, match="not a TPUGraphs"):
        featurize_file(tmp_path / "a.pb", tmp_path / "a.npz")
