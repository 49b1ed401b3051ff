"""Boxes, their overlap and suppression, and the table of detections. None of it needs torch."""
