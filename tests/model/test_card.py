import json

import pytest

from skewbox.model.card import BUNDLED_MODEL, CARD_FILE, read_card, write_card
from skewbox.model.config import PRESETS
from skewbox.model.errors import ModelError


def test_the_bundled_model_is_nano_and_states_its_terms():
    card = read_card(BUNDLED_MODEL)
    assert card.detector == PRESETS["nano"]
    assert len(card.classes) == 15
    assert "non-commercial" in card.licence
    assert sum(path.stat().st_size for path in BUNDLED_MODEL.iterdir()) < 25e6


def test_a_card_survives_writing(tmp_path):
    card = read_card(BUNDLED_MODEL).model_copy(update={"classes": ("Kühlschiff", 'a "b"')})
    write_card(card, tmp_path)
    assert read_card(tmp_path) == card


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2, "novelty": 1}, "upgrade skewbox"),
        ({"tile_sides": [500]}, "tile_sides"),
        ({"tile_overlap": 1024}, "tile_overlap"),
        ({"classes": []}, "classes"),
    ],
)
def test_an_unusable_card_is_refused_by_name(tmp_path, change, message):
    fields = json.loads((BUNDLED_MODEL / CARD_FILE).read_text())
    (tmp_path / CARD_FILE).write_text(json.dumps(fields | change))
    with pytest.raises(ModelError, match=message):
        read_card(tmp_path)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format_version": "one"}'])
def test_a_damaged_card_is_refused(tmp_path, text):
    (tmp_path / CARD_FILE).write_text(text)
    with pytest.raises(ModelError, match="damaged"):
        read_card(tmp_path)
