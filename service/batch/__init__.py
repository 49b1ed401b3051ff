"""Many inputs at once, as the command and jobs both run them."""
