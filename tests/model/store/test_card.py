import json
import shutil

import pytest

from skewbox.model.config import PRESETS
from skewbox.model.errors import ModelError
from skewbox.model.store.card import (
    BUNDLED_MODEL,
    CARD_FILE,
    model_digest,
    read_card,
    write_card,
)
from skewbox.model.store.migrations import CARD_VERSION
from support.paths import FIXTURES


def test_the_bundled_model_is_nano_and_states_its_terms():
    card = read_card(BUNDLED_MODEL)
    assert card.network == PRESETS["nano"]
    assert len(card.classes) == 15
    assert "non-commercial" in card.licence
    assert sum(path.stat().st_size for path in BUNDLED_MODEL.iterdir()) < 25e6


def test_a_card_survives_writing(tmp_path):
    card = read_card(BUNDLED_MODEL).model_copy(update={"classes": ("Kühlschiff", 'a "b"')})
    write_card(card, tmp_path)
    assert read_card(tmp_path) == card


@pytest.mark.parametrize("version", range(1, CARD_VERSION))
def test_an_earlier_card_opens_whole_and_is_written_as_the_current_version(tmp_path, version):
    fixture = FIXTURES / f"card-version-{version}.json"
    old = shutil.copy(fixture, tmp_path / CARD_FILE)
    stored, card = json.loads(old.read_text()), read_card(tmp_path)
    # A resumed run holds its card at the version that it started with.
    write_card(card.model_copy(update={"format_version": version}), tmp_path)
    written = json.loads(old.read_text())

    def holds(new, old):
        return all(holds(new[k], old[k]) for k in old) if isinstance(old, dict) else new == old

    assert stored["format_version"] == version
    assert holds(written, stored | {"format_version": CARD_VERSION})


def test_the_digest_follows_the_card_and_the_graphs_but_not_the_place(tmp_path):
    model = shutil.copytree(BUNDLED_MODEL, tmp_path / "model")
    card, digests = read_card(model), [model_digest(BUNDLED_MODEL)]
    write_card(card, model)
    assert model_digest(model) == digests[0]
    write_card(card.model_copy(update={"min_score": 0.9}), model)
    digests.append(model_digest(model))
    for name in ("trunk.onnx", "head.onnx"):
        (model / name).write_bytes(b"another graph")
        digests.append(model_digest(model))
    assert len(set(digests)) == 4


def test_a_file_of_weights_given_as_a_model_is_pointed_to_import(tmp_path):
    (tmp_path / "best.onnx").touch()
    with pytest.raises(ModelError, match="skewbox import"):
        read_card(tmp_path / "best.onnx")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": CARD_VERSION + 1, "novelty": 1}, "upgrade skewbox"),
        ({"tile_sides": [500]}, "tile_sides"),
        ({"tile_overlap": 1280}, "tile_overlap"),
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
