import numpy as np
import pytest

from tests.helpers import files_of, rewrite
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


def test_frequency_counts_raw_rows_across_chunks(source, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "CHUNK_BYTES", 1)
    rows = np.r_[np.zeros(50, int), np.arange(96)]
    take = {key: lambda x: x[rows] for key in ("node_config_feat", "config_runtime")}
    path = rewrite(source, tmp_path / "repeats.npz", **take)
    options, stored = read_npz(path)[0].options, np.load(path)["node_config_feat"]
    expected = (stored[:, options.owners] == options.layouts).all(axis=2).mean(axis=0)
    np.testing.assert_allclose(options.frequency, expected, rtol=1e-6)


@pytest.mark.parametrize("convert", [np.asfortranarray, np.int8, np.float64])
def test_other_encodings_read_alike(source, tmp_path, convert):
    path = rewrite(source, tmp_path / "other.npz", node_config_feat=convert, node_feat=np.float64)
    assert np.array_equal(expanded(*read_npz(path)), expanded(*read_npz(source)))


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
