"""Turns weights that other libraries trained into model folders."""
