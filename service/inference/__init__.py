"""Detection in a scene: plan, read and run blocks, merge."""
