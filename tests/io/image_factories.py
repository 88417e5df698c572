"""Factories for synthetic images and DICOM files."""

import numpy as np
from PIL import Image
from pydicom import Dataset, FileMetaDataset, uid


def create_texture(seed, size=96):
    """Create a (size, size) uint8 image of two-scale noise, which is unique to `seed`."""
    rng = np.random.default_rng(seed)
    pixels = np.full((size, size), 30, np.uint8)
    for grid_size in (4, 16):
        noise = Image.fromarray(rng.integers(0, 128, (grid_size, grid_size), np.uint8))
        pixels += np.asarray(noise.resize((size, size), Image.BICUBIC)) // 2
    return pixels


def save_image(path, pixels, **save_options):
    """Write `pixels` to `path` with Pillow, creating parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **save_options)
    return path


def create_dicom(pixels, photometric_interpretation="MONOCHROME2", bits_stored=None, **elements):
    """Create an uncompressed DICOM dataset that holds `pixels` and the additional `elements`."""
    header = Dataset()
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    header.SOPClassUID = uid.SecondaryCaptureImageStorage
    header.SOPInstanceUID = "1.2.3"
    header.set_pixel_data(
        pixels,
        photometric_interpretation,
        bits_stored or 8 * pixels.itemsize,
        generate_instance_uid=False,
    )
    header.update(elements)
    return header


def save_dicom(path, header):
    """Write the dataset `header` to `path`, creating parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    header.save_as(path, enforce_file_format=True)
    return path
