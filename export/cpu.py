"""What this machine's processor can do."""

import functools

from llvmlite.binding import get_host_cpu_features

from skewbox.model.card import ModelCard

_VNNI = ("avx512vnni", "avxvnni")


@functools.cache
def features() -> frozenset[str]:
    return frozenset(name for name, present in get_host_cpu_features().items() if present)


def int8_obstacle(card: ModelCard) -> str | None:
    """Why the model's int8 trunk cannot be trusted here."""
    if "avx2" not in features():
        return "this processor has no AVX2 instructions"
    if card.int8_needs_vnni and features().isdisjoint(_VNNI):
        return "this processor has no VNNI instructions; fit the int8 trunk again to do without"
    return None
