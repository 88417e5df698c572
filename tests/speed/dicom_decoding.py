"""Time the decoding of one DICOM radiograph: `python -m tests.speed.dicom_decoding`."""

import tempfile
import timeit
from pathlib import Path

import numpy as np
import pydicom
from pydicom import pixels, uid

from tests.speed.common import Measurement, print_measurements
from vlbench import read_image


def write_radiograph(dicom_path, image_size):
    """Write uncompressed 12-bit MONOCHROME1 noise, with a VOI window."""
    dataset = pydicom.Dataset()
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPClassUID = uid.ComputedRadiographyImageStorage
    pixel_values = np.random.default_rng(0).integers(0, 4096, (image_size, image_size), np.uint16)
    dataset.set_pixel_data(pixel_values, "MONOCHROME1", 12)
    dataset.WindowCenter = 1800
    dataset.WindowWidth = 3000
    dataset.save_as(dicom_path, enforce_file_format=True)


def decode_with_pydicom(dicom_path):
    dataset = pydicom.dcmread(dicom_path)
    modality_values = pixels.apply_modality_lut(dataset.pixel_array, dataset)
    windowed_values = pixels.apply_voi_lut(modality_values, dataset)
    return np.rint(255 - windowed_values * (255 / 4095)).astype(np.uint8)


def measure_decoding(image_size=2500):
    with tempfile.TemporaryDirectory() as directory:
        dicom_path = Path(directory, "chest.dcm")
        write_radiograph(dicom_path, image_size)
        expected_pixels = decode_with_pydicom(dicom_path).astype(int)
        assert np.abs(expected_pixels - read_image(dicom_path)).max() <= 1
        vlbench_seconds = min(timeit.repeat(lambda: read_image(dicom_path), number=1))
        baseline_seconds = min(timeit.repeat(lambda: decode_with_pydicom(dicom_path), number=1))
    yield Measurement(
        f"Decoding a {image_size} px DICOM radiograph",
        "pydicom's per-pixel windowing",
        vlbench_seconds,
        baseline_seconds,
    )


if __name__ == "__main__":
    print_measurements(measure_decoding())
