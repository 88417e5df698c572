"""The `openi` dataset."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vlbench import ConfigError, Dataset, DatasetError, Sample, SplitName, Task

from . import layout
from .labels import MESH_HEADINGS
from .reports import RadiologyReport

_SOURCE = (
    "The Indiana University chest X-ray collection (Demner-Fushman et al., JAMIA 2016), manually "
    "annotated at Indiana University and the US National Library of Medicine. CC BY-NC-ND 4.0. The "
    "split and the labeling rule follow Li, Wang and Luo (BIBM 2020)."
)
_DEFAULT_FRONTAL_SUFFIX = "1001"


def load_published_split() -> tuple[dict[int, SplitName], dict[int, str]]:
    """Return the split name and the frontal image's file name suffix, each by report number."""
    published = tomllib.loads(Path(__file__).with_name("published.toml").read_text("utf-8"))
    splits = {
        number: split_name
        for split_name, numbers in published["split"].items()
        for number in numbers
    }
    frontal_suffixes = dict.fromkeys(splits, _DEFAULT_FRONTAL_SUFFIX)
    for suffix, numbers in published["endings"].items():
        frontal_suffixes |= dict.fromkeys(numbers, suffix)
    return splits, frontal_suffixes


@dataclass(frozen=True)
class OpenI(Dataset):
    """OpenI from the official archives (extracted or not), the Kaggle edition or openIdf.csv.

    Without --data, the reports (1 MB) are downloaded.

    images: `found` uses the images under --data if none is missing. `download` downloads them
        (1.4 GB) if any is missing. `none` loads the reports only.
    hernia: `paper` uses the published Hernia label, which has no positive case. `corrected` derives
        it from the MeSH terms.
    """

    images: Literal["found", "download", "none"] = "found"
    hernia: Literal["paper", "corrected"] = "paper"

    def load(self, root: Path | None) -> Task:
        if root is not None and not root.exists():
            raise DatasetError(
                f"--data path does not exist: {root}. Expected an OpenI directory, archive or "
                "table. Correct the path, or omit --data to download OpenI."
            )
        splits, frontal_suffixes = load_published_split()
        file_paths = [] if root is None or root.is_file() else list(layout.iter_files(root))
        image_paths = {}
        if self.images != "none":
            image_paths = layout.find_images(file_paths, frontal_suffixes)
        all_reports = self._load_reports(root, file_paths, frontal_suffixes)
        reports = self._select_reports(all_reports, splits, root)
        if self.images == "download" and len(image_paths) < len(splits):
            archive_path = layout.download_archive(layout.IMAGE_ARCHIVE)
            image_paths = layout.extract_images(archive_path, frontal_suffixes)

        has_all_images = len(image_paths) == len(splits)
        missing_images_message = ""
        if not has_all_images:
            missing_images_message = self._describe_missing_images(image_paths, frontal_suffixes)
        excluded_label = "Hernia" if self.hernia == "paper" else None
        samples = [
            Sample(
                name=f"CXR{report.number}",
                labels=tuple(label for label in report.findings if label != excluded_label),
                image=image_paths[report.number] if has_all_images else None,
                patient=str(report.number),
                report=report.text,
                split=splits[report.number],
            )
            for report in reports
        ]
        return Task(
            name="OpenI" if self.hernia == "paper" else "OpenI, with hernias",
            classes=list(MESH_HEADINGS),
            samples=samples,
            multilabel=True,
            source=_SOURCE,
            origins=("OpenI",),
            notes=self._build_notes(samples),
            allow_overlap=True,
            missing_images=missing_images_message,
        )

    def _load_reports(
        self, root: Path | None, file_paths: Sequence[Path], frontal_suffixes: Mapping[int, str]
    ) -> list[RadiologyReport]:
        """Read the reports from `root` or the `file_paths` under it, or else download them."""
        if root is not None and root.is_file():
            return layout.read_reports(root)
        reports = layout.find_reports(file_paths)
        if reports is not None:
            return reports
        if (
            root is not None
            and self.images != "download"
            and not layout.find_images(file_paths, frontal_suffixes)
        ):
            raise DatasetError(
                f"No OpenI files found in {root}: expected {layout.REPORT_ARCHIVE}, "
                "indiana_reports.csv, openIdf.csv or the images. Correct --data, or omit it to "
                "download OpenI."
            )
        return layout.read_reports(layout.download_archive(layout.REPORT_ARCHIVE))

    def _select_reports(
        self, reports: Sequence[RadiologyReport], splits: Mapping[int, SplitName], root: Path | None
    ) -> list[RadiologyReport]:
        """Return the `reports` of the published split, sorted by number.

        Raises:
            DatasetError: If a report is missing, has conflicting duplicates or contradicts
                `splits`.
            ConfigError: If `hernia` is `corrected` and the reports have no MeSH terms.
        """
        reports_by_number: dict[int, RadiologyReport] = {}
        for report in reports:
            if reports_by_number.setdefault(report.number, report) != report:
                raise DatasetError(
                    f"{root} contains conflicting versions of report {report.number}. Expected one "
                    "version per report. Remove the other versions."
                )
            if report.split is None:
                continue
            if report.split != splits.get(report.number):
                raise DatasetError(
                    f"{root} assigns report {report.number} to split '{report.split}', which "
                    f"differs from the published split ({splits.get(report.number, 'excluded')}). "
                    "To use a custom split, pass a manifest as --dataset."
                )
            if self.hernia == "corrected":
                raise ConfigError(
                    "hernia=corrected requires MeSH terms, which openIdf.csv does not contain. Set "
                    f"--data to {layout.REPORT_ARCHIVE} or indiana_reports.csv."
                )
        if missing_numbers := splits.keys() - reports_by_number.keys():
            raise DatasetError(
                f"{root} is missing {len(missing_numbers):,} of the {len(splits):,} reports in the "
                f"published split, such as report {min(missing_numbers)}. Download "
                f"{layout.BASE_URL}{layout.REPORT_ARCHIVE} again."
            )
        return [reports_by_number[number] for number in sorted(splits)]

    def _build_notes(self, samples: Sequence[Sample]) -> tuple[str, ...]:
        train_reports = {sample.report for sample in samples if sample.split == "train"}
        test_reports = [sample.report for sample in samples if sample.split == "test"]
        duplicate_count = sum(report in train_reports for report in test_reports if report)
        empty_count = sum(not sample.report for sample in samples)
        hernia_notes = {
            "paper": "Hernia has no positive case in the published labels, so its AUC is "
            "undefined.",
            "corrected": "Hernia is derived from the MeSH terms, unlike in the published labels, "
            "so mean scores are not comparable with the paper's.",
        }
        return (
            "The labels were derived from the reports, so a method that reads the report can score "
            "well without the image.",
            f"{duplicate_count} of the {len(test_reports)} test reports also occur verbatim in the "
            "training set.",
            f"{empty_count} reports are empty, and are included.",
            hernia_notes[self.hernia],
        )

    def _describe_missing_images(
        self, image_paths: Mapping[int, Path], frontal_suffixes: Mapping[int, str]
    ) -> str:
        if self.images == "none":
            return "Images are disabled by openi:images=none. Use openi:images=download."
        report_number = min(frontal_suffixes.keys() - image_paths.keys())
        return (
            f"Found {len(image_paths):,} of {len(frontal_suffixes):,} frontal OpenI images. The "
            f"first missing file is CXR{report_number}_IM-*-{frontal_suffixes[report_number]}.png. "
            f"Save {layout.BASE_URL}{layout.IMAGE_ARCHIVE} (1.4 GB) in the --data directory, or "
            "use openi:images=download."
        )
