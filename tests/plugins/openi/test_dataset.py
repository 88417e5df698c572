import csv
import hashlib
import shutil
import tarfile
import tomllib
from collections import Counter
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.plugins.berthop.tiny_models import save_tiny_bert
from vlbench import ConfigError, DatasetError
from vlbench.testing import assert_conforms
from vlbench_openi import dataset, layout, vlbench_datasets
from vlbench_openi.dataset import OpenI, load_published_split
from vlbench_openi.labels import MESH_HEADINGS, extract_findings


class SampleRecord(NamedTuple):
    name: str
    labels: tuple[str, ...]
    report: str
    split: str


# Report number: (MeSH terms, findings section, impression section)
REPORTS = {
    1: (["normal"], "Clear  lungs.", "Normal."),
    2: (["Pericardial Effusion/small", "Hernia, Hiatal"], "", "Fluid, and a hernia."),
    3: (["Subcutaneous Emphysema", "Nodule/lung/left"], "", ""),
    6: (["Lung/Mass"], "Clear lungs.", "Normal."),
    7: (["Mass"], "Not in the split.", ""),
}
EXPECTED_RECORDS = [
    SampleRecord("CXR1", (), "Clear lungs. Normal.", "train"),
    SampleRecord("CXR2", ("Effusion",), "Fluid, and a hernia.", "train"),
    SampleRecord("CXR3", ("Nodule",), "", "train"),
    SampleRecord("CXR6", (), "Clear lungs. Normal.", "test"),
]
FRONTAL_STEMS = [
    "CXR1_1_IM-0001-4001",
    "CXR2_IM-0652-1001",
    "CXR3_IM-0013-1001",
    "CXR6_IM-2192-1001",
]
IMAGE_STEMS = [*FRONTAL_STEMS, "CXR1_1_IM-0001-1001", "CXR2_IM-0652-2001", "CXR3_IM-0001-1001"]


@pytest.fixture
def fake_split(monkeypatch):
    """Replace the published split with one of four reports, and fail on any download."""
    splits = {int(record.name.removeprefix("CXR")): record.split for record in EXPECTED_RECORDS}
    frontal_suffixes = {1: "4001", 2: "1001", 3: "0013-1001", 6: "1001"}
    monkeypatch.setattr(dataset, "load_published_split", lambda: (splits, frontal_suffixes))
    monkeypatch.setattr(layout, "download", lambda url, **_: pytest.fail(f"downloaded {url}"))


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


def write_images(directory, file_names):
    directory.mkdir(parents=True)
    for file_name in [*file_names, "Thumbs.db"]:
        (directory / file_name).write_text(file_name)


def write_extracted_layout(root):
    report_directory = root / "ecgen-radiology"
    report_directory.mkdir()
    for number, (mesh_terms, findings, impression) in REPORTS.items():
        sections = {"INDICATION": "Cough.", "FINDINGS": findings, "IMPRESSION": impression}
        abstract_xml = "".join(
            f'<AbstractText Label="{label}">{text}</AbstractText>'
            for label, text in sections.items()
        )
        mesh_xml = "".join(f"<major>{term}</major>" for term in mesh_terms)
        (report_directory / f"{number}.xml").write_text(
            f"<eCitation><Abstract>{abstract_xml}</Abstract>"
            f"<MeSH>{mesh_xml}<automatic>Mass</automatic></MeSH></eCitation>"
        )
    write_images(root / "NLMCXR_png", [f"{stem}.png" for stem in IMAGE_STEMS])


def write_archive_layout(root):
    write_extracted_layout(root)
    archives = {layout.REPORT_ARCHIVE: "ecgen-radiology", layout.IMAGE_ARCHIVE: "NLMCXR_png"}
    for archive_name, directory_name in archives.items():
        with tarfile.open(root / archive_name, "w:gz") as archive:
            archive.add(root / directory_name, directory_name)
        shutil.rmtree(root / directory_name)


def write_kaggle_layout(root):
    rows = [
        (number, ";".join(mesh_terms), findings, impression)
        for number, (mesh_terms, findings, impression) in REPORTS.items()
    ]
    write_csv(root / "indiana_reports.csv", [("uid", "MeSH", "findings", "impression"), *rows])
    file_names = [
        stem.removeprefix("CXR").replace("1_1_", "1_") + ".dcm.png" for stem in IMAGE_STEMS
    ]
    write_images(root / "images" / "images_normalized", file_names)


def write_berthop_layout(root):
    rows = [["", "id", *MESH_HEADINGS, "split", "TXT"]]
    for index, record in enumerate(EXPECTED_RECORDS):
        targets = [int(finding in record.labels) for finding in MESH_HEADINGS]
        report_number = record.name.removeprefix("CXR")
        rows.append([index, report_number, *targets, record.split, record.report + " "])
    write_csv(root / "openIdf.csv", rows)
    write_images(root / "png", [f"{stem}.png" for stem in IMAGE_STEMS])


def get_records(task):
    return [
        SampleRecord(sample.name, sample.labels, sample.report, sample.split)
        for sample in task.samples
    ]


def get_image_id(file_name):
    """Return the study and image numbers, which are the same in every edition."""
    return file_name.split(".")[0].partition("_IM")[2]


@pytest.mark.parametrize(
    "write_layout",
    [write_extracted_layout, write_archive_layout, write_kaggle_layout, write_berthop_layout],
)
def test_all_layouts_load_identical_samples(fake_split, tmp_path, write_layout):
    write_layout(tmp_path)
    task = OpenI().load(tmp_path)
    assert get_records(task) == EXPECTED_RECORDS
    image_ids = [get_image_id(sample.image.name) for sample in task.samples]
    assert image_ids == [get_image_id(stem) for stem in FRONTAL_STEMS]
    assert "1 of the 1 test reports also occur verbatim in the training set." in task.notes


def test_openi_passes_conformance_checks(fake_split, tmp_path):
    write_kaggle_layout(tmp_path)
    assert_conforms("openi:images=none", data=tmp_path)


def test_run_without_images_accepts_only_report_methods(fake_split, tmp_path, cli):
    data_root = tmp_path / "data"
    data_root.mkdir()
    write_kaggle_layout(data_root)
    shutil.rmtree(data_root / "images")
    path_options = ["--data", data_root, "--out", tmp_path / "out"]
    assert cli("run", "openi-reports", "--adapter", "tfidf", *path_options).code == 0
    assert "verbatim" in (tmp_path / "out" / "README.md").read_text()

    adapter = f"berthop:init={save_tiny_bert(tmp_path / 'bert')}"
    method_options = ["--backbone", "pixelhop", "--adapter", adapter, "--shots", "all"]
    result = cli("run", "--dataset", "openi", *method_options, *path_options)
    assert result.code == 2
    assert "openi:images=download" in result.err


def test_corrected_hernia_requires_mesh_terms(fake_split, tmp_path):
    write_berthop_layout(tmp_path)
    with pytest.raises(ConfigError, match="hernia=corrected"):
        OpenI(hernia="corrected").load(tmp_path)
    write_extracted_layout(tmp_path)
    assert OpenI(hernia="corrected").load(tmp_path).samples[1].labels == ("Effusion", "Hernia")


def test_images_none_ignores_available_images(fake_split, tmp_path):
    write_extracted_layout(tmp_path)
    assert OpenI(images="none").load(tmp_path).samples[0].image is None


def test_missing_image_loads_reports_only(fake_split, tmp_path):
    write_extracted_layout(tmp_path)
    (tmp_path / "NLMCXR_png" / f"{FRONTAL_STEMS[1]}.png").unlink()
    task = OpenI().load(tmp_path)
    assert get_records(task) == EXPECTED_RECORDS
    assert [sample.image for sample in task.samples] == [None] * 4
    assert "3 of 4" in task.missing_images
    assert "CXR2_IM-*-1001.png" in task.missing_images


@pytest.mark.parametrize(
    ("images", "expected_archives"),
    [
        ("found", [layout.REPORT_ARCHIVE]),
        ("download", [layout.REPORT_ARCHIVE, layout.IMAGE_ARCHIVE]),
    ],
)
def test_images_are_downloaded_only_on_request(
    fake_split, tmp_path, monkeypatch, images, expected_archives
):
    write_archive_layout(tmp_path)
    requested_checksums = {}

    def record_download(url, sha256):
        archive_name = url.removeprefix(layout.BASE_URL)
        requested_checksums[archive_name] = sha256
        return tmp_path / archive_name

    monkeypatch.setattr(layout, "download", record_download)
    task = OpenI(images=images).load(None)
    assert get_records(task) == EXPECTED_RECORDS
    assert requested_checksums == {name: layout.ARCHIVE_SHA256[name] for name in expected_archives}
    assert (task.samples[0].image is not None) == (images == "download")


@pytest.mark.parametrize(
    ("write_layout", "relative_path", "old_text", "new_text", "message_pattern"),
    [
        (write_extracted_layout, "ecgen-radiology/2.xml", "</eCitation>", "", r"parse .*2\.xml"),
        (write_extracted_layout, "ecgen-radiology/2.xml", "MeSH", "Other", r"2\.xml.*MeSH"),
        (write_kaggle_layout, "indiana_reports.csv", "\n2,", "\n9,", "missing 1 .* report 2"),
        (write_kaggle_layout, "indiana_reports.csv", "\n7,", "\n2,", "conflicting .* report 2"),
        (write_kaggle_layout, "indiana_reports.csv", "\n2,", "\ntwo,", "line 3.*'uid'.*'two'"),
        (write_berthop_layout, "openIdf.csv", "0,test", ",test", "line 5.*empty"),
        (write_berthop_layout, "openIdf.csv", "test", "train", "report 6 .*'train'"),
    ],
)
def test_load_rejects_corrupt_reports(
    fake_split, tmp_path, write_layout, relative_path, old_text, new_text, message_pattern
):
    write_layout(tmp_path)
    path = tmp_path / relative_path
    path.write_text(path.read_text().replace(old_text, new_text))
    with pytest.raises(DatasetError, match=message_pattern):
        OpenI().load(tmp_path)


def test_load_rejects_directory_without_openi_files(fake_split, tmp_path):
    with pytest.raises(DatasetError, match=f"{tmp_path.name}.*{layout.REPORT_ARCHIVE}"):
        OpenI().load(tmp_path)


def test_load_rejects_nonexistent_root(fake_split, tmp_path):
    with pytest.raises(DatasetError, match=r"--data.*absent"):
        OpenI().load(tmp_path / "absent")


@given(st.lists(st.sampled_from(sorted(MESH_HEADINGS))), st.text())
def test_extract_findings_ignores_qualifiers(findings, qualifier):
    mesh_terms = [f"{MESH_HEADINGS[finding][-1]}/{qualifier}" for finding in findings]
    mesh_terms.append(f"Lung/{qualifier}/Mass")
    assert set(extract_findings(mesh_terms)) == set(findings)


def test_published_split_has_expected_sizes():
    splits, frontal_suffixes = load_published_split()
    assert Counter(splits.values()) == {"train": 2912, "test": 772}
    assert frontal_suffixes.keys() == splits.keys()


def test_published_class_aucs_match_classes_and_means():
    (spec,) = vlbench_datasets()
    benchmarks = {path.stem: tomllib.loads(path.read_text()) for path in spec.benchmarks}
    for benchmark in benchmarks.values():
        for result in benchmark.get("published", ()):
            assert result.get("class_auc", {}).keys() <= MESH_HEADINGS.keys()
    for result in benchmarks["openi"]["published"][2:]:
        assert sum(result["class_auc"].values()) / 13 == pytest.approx(result["auc"], abs=1e-4)


def test_official_reports_match_berthop_table(real_data):
    data_root = real_data / "openi"
    checksum = hashlib.sha256((data_root / layout.REPORT_ARCHIVE).read_bytes()).hexdigest()
    assert checksum == layout.ARCHIVE_SHA256[layout.REPORT_ARCHIVE]
    with (data_root / "openIdf.csv").open(encoding="utf-8", newline="") as file:
        expected_records = [
            SampleRecord(
                name=f"CXR{row['id']}",
                labels=tuple(finding for finding in MESH_HEADINGS if row[finding] == "1"),
                report=row["TXT"],
                split=row["split"],
            )
            for row in csv.DictReader(file)
        ]
    official_records = get_records(OpenI().load(data_root))
    assert len(official_records) == 3684
    identical_text_count = 0
    for actual, expected in zip(official_records, expected_records, strict=True):
        assert actual._replace(report="") == expected._replace(report="")
        identical_text_count += actual.report.split() == expected.report.split()
    assert identical_text_count == 3621

    assert get_records(OpenI().load(data_root / "kaggle")) == official_records
    table_labels = [sample.labels for sample in OpenI().load(data_root / "openIdf.csv").samples]
    assert table_labels == [record.labels for record in official_records]


def test_frontal_suffixes_match_kaggle_projections(real_data, tmp_path):
    with (real_data / "openi/kaggle/indiana_projections.csv").open() as file:
        projections = {
            tmp_path / row["filename"]: row["projection"] for row in csv.DictReader(file)
        }
    _, frontal_suffixes = load_published_split()
    image_paths = layout.find_images(list(projections), frontal_suffixes)
    assert len(image_paths) == 3684
    nonfrontal_numbers = [
        number for number, path in image_paths.items() if projections[path] != "Frontal"
    ]
    assert nonfrontal_numbers == [994]
