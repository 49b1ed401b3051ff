"""Labelled images, and the training crops cut from them."""
