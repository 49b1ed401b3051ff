"""What users touch: scenes, the HTTP API and the command line."""
