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
