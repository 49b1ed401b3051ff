"""What can stand in a job's way, other than its inputs."""

from skewbox.model.errors import BackendError, DeviceLostError, SkewboxError
from skewbox.service.scene.errors import ChangedError, MissingError, PassingFaultError

# Worth another try.
PASSING = (PassingFaultError, ChangedError, BackendError, DeviceLostError, OSError, MemoryError)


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
