"""The service's errors. Each message names the cause."""

from skewbox.model.errors import BackendError, DeviceLostError, SkewboxError


class UnknownFormatError(SkewboxError):
    """The file is not an image in one of the listed formats."""


class UnusableImageError(SkewboxError):
    """The image is damaged, or its pixels or location cannot be used."""


class OptionError(SkewboxError):
    """An option is invalid, or does not suit this image or model."""


class TooLargeError(SkewboxError):
    """The input is past a stated limit."""


class ForbiddenError(SkewboxError):
    """A path or URL is outside the places that may be read."""


class MissingError(UnusableImageError):
    """There is no such file."""


class ChangedError(UnusableImageError):
    """The file was changed while it was being read."""


class TransientError(SkewboxError):
    """The input is not at fault, and trying again may work: a connection dropped, say."""


class NoRoomError(TransientError):
    """The disk, or the quota for temporary files, is full."""


# Worth another try.
TRANSIENT = (TransientError, ChangedError, BackendError, DeviceLostError, OSError, MemoryError)


class UnknownJobError(MissingError):
    """There is no such job or input."""


class ConflictError(SkewboxError):
    """The job is not in a state to give what was asked for."""


class ClusterAwayError(SkewboxError):
    """No worker can take the work now. The job waits for as long as it takes."""


class WorkerKilledError(SkewboxError):
    """Dask gave up on work that was on too many workers when they died."""


class StoppedError(Exception):
    """The job was deleted, or the server is stopping."""


class ClientLeftError(StoppedError):
    """The client of a request has disconnected."""


class BusyError(SkewboxError):
    """The server has as many requests as it takes."""
