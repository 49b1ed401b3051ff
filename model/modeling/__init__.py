"""Oriented R-CNN, part by part."""
