"""The limits on image size and frame count that apply to every format."""

MAX_PIXELS = 80_000_000
PIXEL_LIMIT_MESSAGE = f"the image exceeds the limit of {MAX_PIXELS:,} pixels. Downsample it"


class ImageDecodeError(Exception):
    """An invalid or unsupported image. `read_image` adds the path and raises `DatasetError`."""


def check_image_size(width: int, height: int) -> None:
    """Raise `ImageDecodeError` if `width * height` exceeds `MAX_PIXELS`."""
    if width * height > MAX_PIXELS:
        raise ImageDecodeError(PIXEL_LIMIT_MESSAGE)


def check_frame_count(frame_count: int) -> None:
    """Raise `ImageDecodeError` if `frame_count` is greater than 1."""
    if frame_count > 1:
        raise ImageDecodeError(
            f"expected a single 2D image, got a volume or series of {frame_count} frames. "
            "Export the required slice or frame as a separate file"
        )
