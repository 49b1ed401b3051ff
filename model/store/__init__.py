"""The model folder: its card, its weights, and where it comes from."""
