"""Settings, as flags and the environment give them."""

from skewbox.service.core.settings import Settings


def test_a_comma_separates_folders_unless_it_is_part_of_a_name(tmp_path):
    (folder := tmp_path / "m,1").mkdir()
    assert Settings.load(model=[str(folder), "a,b"]).model == [str(folder), "a", "b"]
