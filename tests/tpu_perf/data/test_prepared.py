import os
import shutil
import sys

import numpy as np
import pytest

from tests.helpers import files_of, rewrite
from tpu_perf.api import UserError, read_npz
from tpu_perf.data.builder import split_into_blocks
from tpu_perf.data.collection import find_npz_root, npz_files
from tpu_perf.data.folds import held_out_programs, program_of
from tpu_perf.data.graph import Configs
from tpu_perf.data.prepared import prepare

LAYOUT = "layout:xla:random"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNKIT_CACHE", str(tmp_path / "cache"))


def rows_of(blocks):
    return sorted(
        (block.values[config].tobytes(), runtime)
        for block in blocks
        for config, runtime in zip(block.config_of_row, block.runtimes.tolist(), strict=True)
    )


def test_blocks_keep_every_row_and_merge_only_for_training():
    rng = np.random.default_rng(0)
    values, runtimes = rng.integers(0, 8, (6000, 4), np.uint8), 2**60 + rng.permutation(6000)
    blocks = split_into_blocks(Configs(values, runtimes, np.ones(6000, int)))
    assert rows_of(blocks) == sorted(zip(map(bytes, values), runtimes.tolist(), strict=True))
    assert sum(len(block.merged_seconds()) for block in blocks) == len(np.unique(values, axis=0))
    assert max(len(block.values) for block in blocks) <= 1024 < len(values)


@pytest.mark.parametrize("collection", [LAYOUT, "tile:xla"])
def test_prepared_graphs_equal_their_files(demo, collection):
    files = files_of(demo, collection, "train")
    prepare(collection, "train", files)
    for path, stored in zip(files, prepare(collection, "train", files)[0], strict=True):
        graph, configs = read_npz(path)
        np.testing.assert_equal(vars(stored.graph()), vars(graph))
        expected = sorted(zip(map(bytes, configs.values), configs.runtimes.tolist(), strict=True))
        assert rows_of(map(stored.block, range(stored.entry.blocks))) == expected
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize("name", ["*array_record*", "dataset_info.json", "metadata.json"])
@pytest.mark.parametrize("kept", [None, 0, 0.5])
def test_a_damaged_cache_is_prepared_again(demo, tmp_path, name, kept):
    files = files_of(demo, LAYOUT, "valid")
    expected = rows_of(graph.block(0) for graph in prepare(LAYOUT, "valid", files)[0])
    damaged = max((tmp_path / "cache").rglob(name))
    data = damaged.read_bytes()
    damaged.unlink() if kept is None else damaged.write_bytes(data[: int(kept * len(data))])
    assert rows_of(graph.block(0) for graph in prepare(LAYOUT, "valid", files)[0]) == expected


def test_a_changed_file_is_noticed_whatever_its_date(demo, tmp_path):
    source = files_of(demo, LAYOUT, "train")[0]
    path = rewrite(source, tmp_path / "graph.npz")
    (before,), first = prepare(LAYOUT, "train", [path])
    stat = path.stat()
    rewrite(source, path, config_runtime=lambda x: x + 1)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    (after,), second = prepare(LAYOUT, "train", [path])
    assert first != second
    assert np.array_equal(after.block(0).runtimes, before.block(0).runtimes + 1)


def test_a_failed_preparation_is_not_taken_for_finished(demo, tmp_path):
    good = files_of(demo, LAYOUT, "train")[0]
    bad = rewrite(good, tmp_path / "bad.npz", node_feat=lambda x: x * np.nan)
    for _ in range(2):
        with pytest.raises(UserError, match=r"^\S+bad\.npz: node_feat holds NaN"):
            prepare(LAYOUT, "train", [good, bad])


def test_finds_kaggles_tree_and_ignores_stray_files(demo, tmp_path):
    root = shutil.copytree(demo / "npz", tmp_path / "npz_all" / "npz")
    assert {find_npz_root(folder) for folder in (tmp_path, root.parent, root)} == {root}
    for name in ("._a.npz", "notes.txt", "A.NPZ"):
        (root / name).touch()
    assert npz_files(root) == [root / "A.NPZ"]


def test_folds_partition_the_programs():
    assert program_of("tile:xla", "retinanet.2x2.fp32_-342c949e14733d96") == "retinanet.2x2.fp32"
    assert program_of(LAYOUT, "bert_24") == "bert_24"
    folds = [held_out_programs("abcdefgabc", 3, fold) for fold in range(3)]
    assert sorted(name for fold in folds for name in fold) == list("abcdefg")
