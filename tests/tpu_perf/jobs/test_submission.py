import csv
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import files_of
from tpu_perf.api import UserError, evaluate, explore, predict, submit
from tpu_perf.ranking.kaggle_csv import read_sample_ids


def read_csv(path):
    with Path(path).open(newline="") as file:
        rows = csv.DictReader(file)
        return {row["ID"]: list(map(int, row["TopConfigs"].split(";"))) for row in rows}


def test_every_official_test_graph_gets_a_row(tpugraphs, layout_run, tile_run, tmp_path):
    data = tpugraphs / "official"
    result = submit([layout_run["run"], tile_run["run"]], data, tmp_path / "s.csv", transfer=True)
    rows, paths = read_csv(result["out"]), list(data.glob("npz/**/test/*.npz"))
    assert len(rows) == len(paths) == 8
    for path in paths:
        entries = rows[":".join([*path.relative_to(data / "npz").parts[:-2], path.stem])]
        count = len(np.load(path)["config_runtime"])
        if "tile" in path.parts:
            assert len(set(entries) & set(range(count))) == len(entries) == 5
        else:
            assert sorted(entries) == list(range(count))
    assert max(map(len, rows.values())) == 1001
    assert set(result["missing_ids"]) == set(read_csv(data / "sample_submission.csv")) - set(rows)


def test_what_has_no_run_is_reported_and_not_filled(demo, layout_run, tmp_path, capsys):
    result = submit(layout_run["run"], demo, tmp_path / "s.csv")
    assert read_csv(result["out"]) == {
        f"layout:xla:random:{path.stem}": predict(layout_run["run"], path)["ranking"]
        for path in files_of(demo, "layout:xla:random", "test")
    }
    assert len(result["missing_collections"]) == 4
    assert len(result["missing_ids"]) == 8 + 3 * 2
    assert "no prediction for layout:nlp:random" in capsys.readouterr().err


def test_the_sample_is_read_however_it_was_saved_and_never_overwritten(demo, layout_run, tmp_path):
    sample = tmp_path / "sample.csv"
    sample.write_bytes(
        b'\xef\xbb\xbfMy sample\r\n\r\nid;topconfigs\r\n"TILE:xla:0A";"0;1"\r\n;\r\n'
    )
    assert read_sample_ids(sample) == ["tile:xla:0a"]
    with pytest.raises(UserError, match="is an input"):
        submit(layout_run["run"], demo, sample, sample=sample)


def test_evaluation_needs_labels_and_can_use_the_papers_rows(tpugraphs, layout_run):
    with pytest.raises(UserError, match=r"npz: has no labels"):
        evaluate(layout_run["run"], tpugraphs / "official", "test")
    rows = tpugraphs / "eval_indices/xla_random.json"
    assert (
        evaluate(layout_run["run"], tpugraphs / "official", rows=rows)["graphs"][0]["configs"]
        == 1000
    )


def test_rows_are_used_only_for_their_own_collection(tpugraphs, layout_run, tmp_path):
    both, folder = ["layout:xla:default", "layout:xla:random"], tpugraphs / "eval_indices"
    scored = partial(evaluate, layout_run["run"], tpugraphs / "official", "valid")
    assert list(scored(both, folder / "xla_random.json")["collections"]) == both[1:]
    (tmp_path / "xla_default.json").write_text('{"unet_3d.4x4.bf16": [0, 1, 2]}')
    (tmp_path / "xla_random.json").write_text('{"unet_3d.4x4.bf16": [0, 1]}')
    assert [graph["configs"] for graph in scored(both, tmp_path)["graphs"]] == [3, 2]
    unnamed = shutil.copy(folder / "xla_random.json", tmp_path / "rows.json")
    for collections, rows in ((both, unnamed), (both[:1], folder / "xla_random.json")):
        with pytest.raises(UserError, match="lists the rows of"):
            scored(collections, rows)


def test_explore_counts_what_the_files_hold(tpugraphs, tmp_path):
    sizes = explore(tpugraphs / "official", tmp_path)["collections"]["layout:xla:default"]
    assert (sizes["graphs"], sizes["max_nodes"]) == (3, 3163)
    assert (sizes["rows"], sizes["distinct_configs"]) == (1159 + 1965 + 1000, 681 + 1469 + 994)
    assert len(list(tmp_path.glob("*.png"))) == 5
