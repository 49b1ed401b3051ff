"""From an image file to located detections. Nothing here knows of HTTP."""
