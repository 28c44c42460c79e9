import csv

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.tpu_perf.examples import seeded
from tpu_perf.data.collection import COLLECTIONS
from tpu_perf.ranking import kaggle_csv

names = st.text("abcXYZ019_.-", min_size=1, max_size=12)
ids = st.builds(kaggle_csv.sample_id, st.sampled_from(COLLECTIONS), names)
rankings = st.integers(1, 12).flatmap(lambda rows: st.permutations(range(rows)))


@seeded
@given(st.dictionaries(ids, rankings, min_size=1, max_size=5))
def test_a_submission_holds_whole_layout_rankings_and_five_tiles(tmp_path_factory, wanted):
    path = tmp_path_factory.getbasetemp() / "hypothesis.csv"
    kaggle_csv.write_submission(path, {key: np.array(rows) for key, rows in wanted.items()})
    header, *lines = csv.reader(path.read_text().splitlines())
    assert header == ["ID", "TopConfigs"] and kaggle_csv.is_submission(path)
    assert [(key, [int(row) for row in rows.split(";")]) for key, rows in lines] == [
        (key, rows[:5] if key.startswith("tile") else rows) for key, rows in wanted.items()
    ]
    assert kaggle_csv.read_sample_ids(path) == list(dict.fromkeys(map(str.lower, wanted)))
