"""Small datasets in CheXpert's layout, with synthetic patients and noise images."""

import csv
import zlib

import numpy as np
from PIL import Image

CLASS_NAMES = ("Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Pleural Effusion")
OTHER_LABELS = (
    "No Finding",
    "Enlarged Cardiomediastinum",
    "Lung Opacity",
    "Lung Lesion",
    "Pneumonia",
    "Pneumothorax",
    "Pleural Other",
    "Fracture",
    "Support Devices",
)
COLUMNS = ("Path", "Sex", "Age", "Frontal/Lateral", "AP/PA", *CLASS_NAMES, *OTHER_LABELS)


def create_record(patient_id, findings, study=1, view="Frontal"):
    """Return a row of train.csv. Label columns that are not in `findings` are blank."""
    image_name = f"patient{patient_id:05}/study{study}/view1_{view.lower()}.jpg"
    return {
        "Path": f"CheXpert-v1.0-small/train/{image_name}",
        "Sex": "Female",
        "Age": 50,
        "Frontal/Lateral": view,
        **findings,
    }


def create_balanced_records(per_class):
    """Return `per_class` single-finding rows per class, with two studies per patient."""
    return [
        create_record(1000 * class_index + index // 2, {finding: 1.0}, study=1 + index % 2)
        for class_index, finding in enumerate(CLASS_NAMES)
        for index in range(per_class)
    ]


def write_table(table_path, records):
    table_path.parent.mkdir(parents=True, exist_ok=True)
    with table_path.open("w", newline="") as file:
        writer = csv.DictWriter(file, COLUMNS)
        writer.writeheader()
        writer.writerows(records)
    return table_path


def get_image_name(image_path):
    """Return the `patient/study/view` suffix of `image_path`."""
    return "/".join(image_path.split("/")[-3:])


def write_images(image_directory, image_paths):
    for image_name in map(get_image_name, image_paths):
        pixels = np.random.default_rng(zlib.crc32(image_name.encode())).integers(0, 256, (16, 20))
        output_path = image_directory / image_name
        output_path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(output_path)


def write_dataset(root, records):
    write_table(root / "train.csv", records)
    write_images(root / "train", [record["Path"] for record in records])
    return root
