"""A pydicom decoding plugin based on imagecodecs.

imagecodecs is BSD-licensed, supports every JPEG family in DICOM, and releases the GIL. Of pydicom's
built-in plugins, only the GPL-licensed one decodes 12-bit JPEG.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import product

import imagecodecs
import numpy as np
from PIL import Image
from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder

from vlbench.io.images.normalization import PixelArray

PLUGIN_NAME = "vlbench"

_JPEG_SYNTAXES = (
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *uid.JPEG2000TransferSyntaxes,
)
_UNSUPPORTED_SYNTAXES = (uid.JPEG2000MCLossless, uid.JPEG2000MC)
_END_OF_IMAGE_MARKER = b"\xff\xd9"


def is_available(transfer_syntax: str) -> bool:
    """Return whether this plugin decodes `transfer_syntax`. pydicom requires this function."""
    return transfer_syntax in _JPEG_SYNTAXES and transfer_syntax not in _UNSUPPORTED_SYNTAXES


def register_plugin() -> None:
    """Add this plugin to pydicom's decoder for each supported transfer syntax."""
    for transfer_syntax in filter(is_available, _JPEG_SYNTAXES):
        get_decoder(transfer_syntax).add_plugin(PLUGIN_NAME, (__name__, "decode_frame"))


def decode_frame(encoded_frame: bytes, runner: DecodeRunner) -> bytes:
    """Decode `encoded_frame` to uncompressed samples.

    Args:
        encoded_frame: A JPEG, JPEG-LS or JPEG 2000 codestream.
        runner: pydicom's decoding state. Its bit depth, planar configuration and color space are
            updated to describe the result.

    Returns:
        The frame's samples, with interleaved channels.

    Raises:
        ValueError: If the frame is truncated, or its size differs from the DICOM header's.
    """
    # libjpeg would fill the remainder of a truncated frame with gray.
    if _END_OF_IMAGE_MARKER not in encoded_frame[-1024:]:
        raise ValueError("the compressed frame is truncated: it has no end-of-image marker")
    is_color = runner.samples_per_pixel > 1
    shape: tuple[int, ...] = (runner.rows, runner.columns)
    if is_color:
        shape += (runner.samples_per_pixel,)
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        encoded_size = Image.open(BytesIO(encoded_frame), formats=["JPEG2000"]).size
        if encoded_size != (runner.columns, runner.rows):
            raise _build_shape_error(shape)
        frame = imagecodecs.jpeg2k_decode(encoded_frame, planar=False, numthreads=1)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    elif runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        # A planar stream needs a planar buffer, which the decoder returns with channels last.
        planar_shape = (runner.samples_per_pixel, runner.rows, runner.columns)
        decode_jpeg_ls = partial(imagecodecs.jpegls_decode, encoded_frame)
        frame = _decode_into_buffer(decode_jpeg_ls, [shape, planar_shape])
    else:
        # Equal input and output color spaces disable conversion, so pydicom follows the header.
        color_space = "RGB" if is_color else None
        decode_jpeg = partial(
            imagecodecs.jpeg8_decode,
            encoded_frame,
            colorspace=color_space,
            outcolorspace=color_space,
        )
        frame = _decode_into_buffer(decode_jpeg, [shape])
    runner.set_option("bits_allocated", 8 * frame.itemsize)
    runner.set_option("planar_configuration", 0)
    return np.reshape(frame, shape).tobytes()


def _decode_into_buffer(
    decoder: Callable[..., PixelArray], shapes: list[tuple[int, ...]]
) -> PixelArray:
    """Call `decoder` with a preallocated output of each of `shapes` until one matches.

    The shapes come from the validated header, so the stream cannot cause a larger allocation.
    """
    for shape, dtype in product(shapes, (np.uint16, np.uint8)):
        with suppress(ValueError):  # The stream has a different bit depth or shape.
            return decoder(out=np.empty(shape, dtype))
    raise _build_shape_error(shapes[0])


def _build_shape_error(expected_shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"the compressed frame does not match the shape {expected_shape} in the DICOM header"
    )
