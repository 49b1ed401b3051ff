"""Failures that a user can act on. Each message names the cause."""


class SkewboxError(Exception):
    """A failure that is shown to the user as one line, without a traceback."""


class ModelError(SkewboxError):
    """A model folder is missing, damaged or unusable."""


class BackendError(SkewboxError):
    """The backend or precision that was asked for cannot run."""


class DeviceLostError(SkewboxError):
    """The GPU has failed, and only a new process can use it again."""


class DataError(SkewboxError):
    """A labelled data set cannot be used."""


class TrainingError(SkewboxError):
    """Training cannot start or continue."""
