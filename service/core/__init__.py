"""Settings, errors, logs and limits, which the rest of the service builds on."""
