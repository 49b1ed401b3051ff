"""The workflows over labelled data: train, evaluate and calibrate."""
