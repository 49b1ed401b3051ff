"""Operators that export as single nodes, so that a runtime can swap in its own kernel."""
