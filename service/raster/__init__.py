"""A scene's pixels, as the model should see them."""
