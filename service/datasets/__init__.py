"""Labelled data sets: every label format, and splits."""
