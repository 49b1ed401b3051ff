"""Places in the checkout."""

from pathlib import Path

SUPPORT = Path(__file__).parent
ROOT, FIXTURES = SUPPORT.parents[1], SUPPORT.parent / "fixtures"
