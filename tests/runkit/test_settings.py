import os

import pytest

from runkit.errors import UserError
from runkit.settings import LoopSettings, checked, load_recipe


def test_reads_a_recipe_saved_on_windows(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_bytes(b"\xef\xbb\xbfsteps = 7\r\n\r\nlearning_rate = 1\r\n")
    assert load_recipe(LoopSettings, path) == LoopSettings(steps=7, learning_rate=1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("stepz = 1", "stepz: unknown key"), ("steps = 0", "steps: .* greater"), ("steps", "TOML")],
)
def test_names_the_file_and_the_mistake(tmp_path, text, cause):
    path = tmp_path / "recipe.toml"
    path.write_text(text)
    with pytest.raises(UserError, match=f"recipe.toml: .*{cause}"):
        load_recipe(LoopSettings, path)


def test_checks_settings_made_in_python():
    with pytest.raises(UserError, match="max_minutes"):
        checked(LoopSettings(max_minutes=-1))


def test_a_recipe_may_come_through_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, b"steps = 7")
    os.close(writing)
    assert load_recipe(LoopSettings, f"/dev/fd/{reading}").steps == 7
