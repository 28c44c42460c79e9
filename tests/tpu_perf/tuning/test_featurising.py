import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from runkit.errors import UserError
from tests.helpers import command
from tpu_perf.api import featurize, featurize_file, read_npz, write_npz
from tpu_perf.data import schema
from tpu_perf.data.hlo.messages import parse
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


ARGUMENTS = [jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in [(2, 8, 8, 3), (3, 5, 3, 7), (7, 9)]]


def lowered():
    return jax.jit(network).lower(*ARGUMENTS).compiler_ir("hlo")


@pytest.mark.parametrize("form", ["function", "module", "file"])
def test_a_program_keeps_its_shapes_and_links_across_calls(form, tmp_path):
    module, out = lowered(), tmp_path / "a.npz"
    if form == "file":
        (tmp_path / "a.pb").write_bytes(module.as_serialized_hlo_module_proto())
        featurize_file(tmp_path / "a.pb", out)
    else:
        write_npz(out, featurize(module) if form == "module" else featurize(network, *ARGUMENTS))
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


def with_modules(kind, count):
    """A message of that kind, whose `count` modules hold `network` and no runs yet."""
    message = parse(kind, b"")
    modules = [message.kernels.add() for _ in range(count)] if kind == "Kernels" else [message]
    for tuned in modules:
        tuned.module.ParseFromString(lowered().as_serialized_hlo_module_proto())
    return message, modules


def kernels_file():
    message, kernels = with_modules("Kernels", 2)
    for kernel in kernels:
        for size, nanoseconds in ((8, 30), (16, 20), (32, 10)):
            run = kernel.runs.add(is_default=int(size == 16), failed=int(size == 32))
            run.profile.nanoseconds = nanoseconds
            run.op.tile.output.extend([size, 2])
    return message.SerializeToString()


def test_kernels_become_a_folder_without_their_failed_runs(tmp_path):
    (tmp_path / "a.pb").write_bytes(kernels_file())
    files = featurize_file(tmp_path / "a.pb", tmp_path / "k.npz")["files"]
    assert sorted(files) == sorted(map(str, tmp_path.glob("k/*.npz"))) and len(files) == 2
    for path in files:
        arrays = np.load(path)
        assert arrays["config_runtime"].tolist() == [30, 20]
        assert arrays["config_runtime_normalizers"].tolist() == [20, 20]
        assert arrays["config_feat"][1, 8:16].tolist() == [16, 2, 0, 0, 0, 0, 18, 32]


def test_measured_layouts_are_kept_and_never_overwritten_by_others(tmp_path):
    message, _ = with_modules("Tuned", 1)
    message.configurable.append(node := featurize(lowered())["node_config_ids"][0])
    for axes, nanoseconds in (([3, 0], 7), ([], 9)):
        run = message.runs.add()
        run.profile.nanoseconds = nanoseconds
        run.module.layouts.nodes.add().tensors.add().values.extend(axes)
    (source := tmp_path / "a.pb").write_bytes(message.SerializeToString())
    for _ in range(2):
        featurize_file(source, out := tmp_path / "a.npz")
    message.runs[0].profile.nanoseconds = 8
    source.write_bytes(message.SerializeToString())
    with pytest.raises(UserError, match="is not an earlier result"):
        featurize_file(source, out)
    arrays = np.load(out)
    assert arrays["node_config_ids"].tolist() == [node]
    assert arrays["config_runtime"].tolist() == [7, 9]
    assert arrays["node_config_feat"].tolist() == [[[3, 0] + [-1] * 16], [[-1] * 18]]


@pytest.mark.parametrize("length", [0, 500, -1])
def test_other_files_are_refused(length, tmp_path):
    (tmp_path / "a.pb").write_bytes(b"HloModule text" if length < 0 else kernels_file()[:length])
    with pytest.raises(UserError, match="not a TPUGraphs"):
        featurize_file(tmp_path / "a.pb", tmp_path / "a.npz")
