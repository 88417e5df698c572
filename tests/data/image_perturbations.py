"""Synthetic scans, and the perturbations that near-duplicate detection must tolerate."""

import io

import numpy as np
from PIL import Image, ImageEnhance, ImageOps


def compress_as_jpeg(image, quality):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def crop_margins(image, margin_fractions):
    """Remove the left, top, right and bottom margins, specified as fractions of the image size."""
    left, top, right, bottom = margin_fractions
    width, height = image.size
    return image.crop((left * width, top * height, (1 - right) * width, (1 - bottom) * height))


def resize_image(image, scale):
    return image.resize((round(image.width * scale), round(image.height * scale)))


PERTURBATIONS = {
    "resize": lambda image, rng: resize_image(image, rng.uniform(0.5, 1.5)),
    "jpeg": lambda image, rng: compress_as_jpeg(image, int(rng.integers(30, 80))),
    "brightness": lambda image, rng: ImageEnhance.Brightness(image).enhance(rng.uniform(1.1, 1.4)),
    "flip": lambda image, rng: ImageOps.flip(image) if rng.integers(2) else ImageOps.mirror(image),
    "rotation": lambda image, rng: image.rotate(90 * rng.integers(1, 4), expand=True),
    "center crop": lambda image, rng: crop_margins(image, [rng.uniform(0.01, 0.1)] * 4),
    "off-center crop": lambda image, rng: crop_margins(image, rng.uniform(0, 0.08, 4)),
}
"""Functions of an image and a random generator that return a near-duplicate, by name."""


def create_smooth_noise(seed, size=64):
    """Return (size, size) noise of about unit variance, with two spatial frequencies."""
    rng = np.random.default_rng(seed)

    def sample_octave(grid_size):
        grid = rng.standard_normal((grid_size, grid_size), np.float32)
        return np.asarray(Image.fromarray(grid).resize((size, size)))

    return sample_octave(6) + 0.6 * sample_octave(16)


def create_scan(patient_index, visit_index=0):
    """Return a (64, 64) uint8 image. Scans of one patient are similar, but not near-duplicates."""
    patient_noise = create_smooth_noise([0, patient_index])
    visit_noise = create_smooth_noise([1, patient_index, visit_index])
    return np.clip(120 + 26 * patient_noise + 16 * visit_noise, 0, 255).astype(np.uint8)
