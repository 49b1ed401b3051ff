"""Why a scene cannot be searched."""

from skewbox.model.errors import SkewboxError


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


class PassingFaultError(SkewboxError):
    """The input is not at fault, and trying again may work: a connection dropped, say."""


class NoRoomError(PassingFaultError):
    """The disk, or the quota for temporary files, is full."""
