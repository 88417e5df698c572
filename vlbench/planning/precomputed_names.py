"""Checks that a sample name denotes one image, since precomputed features are looked up by name."""

from collections import defaultdict
from pathlib import PurePosixPath

from vlbench.errors import DatasetError
from vlbench.features.input_types import get_first_feature_type
from vlbench.planning.dataset_plan import DatasetPlan


class SampleNameIndex:
    """The sample names of all datasets in a run that uses precomputed features."""

    def __init__(self) -> None:
        # Each name maps to its file hash, or to its dataset's location if there are no images.
        self._images: dict[str, str] = {}

    def add_dataset(self, plan: DatasetPlan) -> None:
        """Add the sample names of `plan.dataset` and of its external test sets to the index.

        Raises:
            DatasetError: If a name denotes different images in two datasets.
        """
        input_types_by_backbone = {
            run.backbone: run.config.input_types
            for run in plan.methods
            if run.backbone and not run.backbone.requires_images
        }
        if not input_types_by_backbone:
            return
        images = dict(self._images)
        for split in plan.folds[0].evaluation_splits:
            sample_table, location = split.sample_table, split.source.location
            new_images = {
                sample.name: metadata.file_hash or location
                for sample, metadata in zip(
                    sample_table.samples, sample_table.image_metadata, strict=True
                )
            }
            for name, image in new_images.items():
                if images.get(name, image) != image:
                    raise DatasetError(
                        f"The dataset '{sample_table.task.name}' and an earlier dataset of this "
                        f"run have different images named {name}, but precomputed features require "
                        "one image per name. Use distinct paths in the manifests and in the "
                        "features file."
                    )
            # A file of bare file names may map two paths to one row. A joint lookup raises then.
            if images and (names := _find_equal_file_names(images | new_images)):
                for backbone, input_types in input_types_by_backbone.items():
                    backbone.get_precomputed_features(names, get_first_feature_type(input_types))
            images |= new_images
        self._images = images


def _find_equal_file_names(paths: dict[str, str]) -> list[str]:
    paths_by_file_name: defaultdict[str, list[str]] = defaultdict(list)
    for path in paths:
        paths_by_file_name[PurePosixPath(path).name].append(path)
    return [path for group in paths_by_file_name.values() if len(group) > 1 for path in group]
