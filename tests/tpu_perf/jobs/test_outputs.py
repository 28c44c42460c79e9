"""No command destroys an input, a run's own file, or a file of another kind."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import files_of
from tpu_perf.api import UserError, analyse, explain, explore, featurize_file, submit


@pytest.mark.parametrize("job", ["submit", "explain", "analyse", "featurize", "explore"])
def test_only_a_commands_own_output_is_replaced(job, demo, layout_run, tpugraphs, tmp_path):
    run = Path(shutil.copytree(layout_run["run"], tmp_path / "run"))
    file = Path(shutil.copy(files_of(demo, "layout:xla:random", "valid")[0], tmp_path))
    (other := tmp_path / "tile_xla.png").write_text("id,name\n1,Ada\n")
    write, precious = {
        "submit": (lambda out: submit(run, demo, out), [run / "run.json", file, other]),
        "explain": (lambda out: explain(run, file, picture=out), [run / "curves.png", file, other]),
        "analyse": (lambda out: analyse(file, run, picture=out), [run / "run.json", file, other]),
        "featurize": (
            lambda out: featurize_file(tpugraphs / "pb/module_tuning_data_layout.pb", out),
            [file],
        ),
        "explore": (lambda out: explore(demo, out.parent, ("tile:xla",)), [other]),
    }[job]
    for path in precious:
        before = path.read_bytes()
        with pytest.raises(UserError, match="choose another --out"):
            write(path)
        assert path.read_bytes() == before
    with pytest.raises(UserError, match="URL"):
        write(Path("ftp://host/folder/x.npz"))
    assert write(tmp_path / "new/x.npz") == write(tmp_path / "new/x.npz")
