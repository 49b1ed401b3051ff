"""Training and scoring on image files, read by the same rules as when they are served."""
