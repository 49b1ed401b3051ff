"""Georeferencing, areas, and geometry on the ground."""
