from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.helpers import files_of, rewrite
from tests.tpu_perf.examples import seeded
from tpu_perf.api import UserError, read_npz
from tpu_perf.data import schema
from tpu_perf.data.reading import archive, npz


@pytest.fixture
def source(demo):
    return files_of(demo, "layout:xla:random", "train")[0]


def expanded(graph, configs):
    return graph.options.layouts[graph.options.starts + configs.values]


def test_every_real_file_reads_without_loss(tpugraphs):
    paths = sorted(tpugraphs.rglob("*.npz"))
    assert len(paths) > 30
    for path in paths:
        graph, configs = read_npz(path)
        with np.load(path) as stored:
            assert np.array_equal(configs.runtimes, stored["config_runtime"])
            assert np.array_equal(graph.features[:, :134], stored["node_feat"][:, :134])
            if graph.kind == "tile":
                assert np.array_equal(configs.values, stored["config_feat"])
            else:
                assert np.array_equal(expanded(graph, configs), stored["node_config_feat"])
        # With the padding repaired, each layout lists each of its axes once.
        listed = graph.layouts[graph.ranks > 0, :, None] == np.arange(6)
        assert listed.sum(axis=1).max() == 1


def test_opcode_numbers_are_upstreams():
    names = "convolution", "dot", "parameter", "reshape", "transpose", "tan"
    assert [schema.OPCODE[name] for name in names] == [26, 34, 63, 75, 98, 120]


@st.composite
def files(draw):
    """The arrays of a small layout or tile file, in any order in memory and any type that fits."""

    def numbers(shape, low, high, dtypes=("i1", "<i8", ">i4", "f4", "f8")):
        dtype = draw(st.sampled_from(dtypes))
        values = draw(arrays(np.int64, shape, elements=st.integers(low, high)))
        return values.astype(dtype, order=draw(st.sampled_from("CF")))

    nodes, rows, edges = draw(st.integers(1, 4)), draw(st.integers(1, 9)), draw(st.integers(0, 5))
    stored = {
        "node_feat": numbers((nodes, 140), 0, 100),
        "node_opcode": numbers(nodes, 0, 120),
        "edge_index": numbers((edges, 2), 0, nodes - 1),
        "config_runtime": numbers(rows, 1, 2**62, ["i8", "u8"]),
    }
    if draw(st.booleans()):
        normalizers = {"config_runtime_normalizers": numbers(rows, 1, 100)}
        return stored | normalizers | {"config_feat": numbers((rows, 24), 0, 100)}
    ids = np.array(draw(st.lists(st.integers(0, nodes - 1), min_size=1, unique=True)))
    layouts = numbers((3, len(ids), 18), -1, 5)[numbers(rows, 0, 2, [int])]
    layouts = np.asarray(layouts, order=draw(st.sampled_from("CF")))
    return stored | {"node_config_ids": ids, "node_config_feat": layouts}


@seeded
@given(files(), st.sampled_from([np.savez, np.savez_compressed]), st.sampled_from([1, 300, 10**6]))
def test_any_file_reads_as_numpy_loads_it(tmp_path_factory, written, save, chunk_bytes):
    save(path := tmp_path_factory.getbasetemp() / "hypothesis.npz", **written)
    with patch.object(archive, "CHUNK_BYTES", chunk_bytes):
        graph, configs = read_npz(path)
    with np.load(path) as stored:
        assert np.array_equal(graph.features[:, :134], stored["node_feat"][:, :134])
        assert np.array_equal(graph.opcodes, stored["node_opcode"])
        assert np.array_equal(graph.edges, stored["edge_index"])
        assert configs.runtimes.tolist() == stored["config_runtime"].tolist()
        if options := graph.options:
            assert np.array_equal(options.nodes, stored["node_config_ids"])
            layouts = stored["node_config_feat"]
            assert np.array_equal(expanded(graph, configs), layouts)
            shares = (layouts[:, options.owners] == options.layouts).all(axis=2).mean(axis=0)
            np.testing.assert_allclose(options.frequency, shares, rtol=1e-6)
        else:
            assert np.array_equal(configs.values, stored["config_feat"])
            assert np.array_equal(configs.normalizers, stored["config_runtime_normalizers"])


def test_an_unknown_opcode_is_ordinary(source, tmp_path):
    path = rewrite(
        source, tmp_path / "new.npz", node_opcode=lambda x: np.r_[999, x[1:].astype(int)]
    )
    assert read_npz(path)[0].opcodes[0] == schema.OPCODE["unknown"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"edge_index": None}, "no array 'edge_index'"),
        ({"edge_index": lambda x: x + 1}, "edge_index is out of range"),
        ({"edge_index": np.transpose}, "edge_index has shape"),
        ({"node_feat": lambda x: x * np.nan}, "node_feat holds NaN"),
        ({"node_config_feat": lambda x: x * np.nan}, "node_config_feat holds NaN"),
        ({"node_config_feat": lambda x: x + 0.5}, "not an axis"),
        ({"node_config_feat": lambda x: x[1:]}, "node_config_feat has shape"),
        ({"node_config_feat": lambda x: np.random.default_rng(0).integers(0, 5, x.shape)}, "limit"),
        ({"node_config_ids": np.zeros_like}, "lists a node twice"),
        ({"config_runtime": np.zeros_like}, "no labels"),
        ({"config_runtime": lambda x: np.r_[x[:-1], 0]}, "not positive in row 95"),
        ({"config_runtime": lambda x: x / 1e9}, "whole numbers"),
        ({"node_opcode": lambda x: x.astype(object)}, "not numbers"),
    ],
)
def test_bad_input_names_the_file_and_the_cause(source, tmp_path, changes, cause):
    with pytest.raises(UserError, match=f"bad.npz: .*{cause}"):
        read_npz(rewrite(source, tmp_path / "bad.npz", **changes), "layout", labelled=True)


def test_damage_anywhere_is_reported_or_harmless(source, tmp_path):
    whole, path, refused = source.read_bytes(), tmp_path / "bad.npz", 0
    expected = expanded(*read_npz(source))
    for at in np.random.default_rng(0).integers(len(whole), size=200):
        path.write_bytes(whole[:at])
        with pytest.raises(UserError, match="truncated"):
            read_npz(path)
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            assert np.array_equal(expanded(*read_npz(path)), expected)
        except UserError:
            refused += 1
    assert refused > 100


def test_tile_data_is_not_taken_for_layout(demo):
    with pytest.raises(UserError, match="holds tile data"):
        read_npz(files_of(demo, "tile:xla", "train")[0], "layout")


def test_oversized_input_is_refused(source, monkeypatch):
    monkeypatch.setattr(npz, "NODES", archive.AtMost(10, "nodes"))
    with pytest.raises(UserError, match="nodes; the limit is 10"):
        read_npz(source)
