"""The ChestX-ray14 dataset."""

import pytest

import vlbench
from tests.io.image_factories import create_texture, save_image
from vlbench import DatasetError
from vlbench.testing import assert_conforms
from vlbench_nih.dataset import ChestXray14

LABEL_TABLE = """\
Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,\
OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],
1_0.png,Edema|Pleural_Thickening,0,1,50,M,PA,9,9,0.1,0.1,
1_1.png,No Finding,1,1,51,M,AP,9,9,0.1,0.1,
2_0.png,Mass,0,2,60,F,PA,9,9,0.1,0.1,
"""


@pytest.fixture
def data_root(tmp_path):
    (tmp_path / "Data_Entry_2017.csv").write_text(LABEL_TABLE)
    (tmp_path / "train_val_list.txt").write_bytes(b"1_0.png\r\n1_1.png")
    (tmp_path / "test_list.txt").write_text("2_0.png\n")
    for index, filename in enumerate(["1_0.png", "1_1.png", "2_0.png"]):
        save_image(tmp_path / f"images_00{index}/images" / filename, create_texture(index))
    return tmp_path


def test_load_joins_labels_splits_and_images(data_root):
    task = ChestXray14().load(data_root)
    assert [(sample.labels, sample.patient, sample.split) for sample in task.samples] == [
        (("Edema", "Pleural_Thickening"), "1", "train"),
        ((), "1", "train"),
        (("Mass",), "2", "test"),
    ]
    assert task.samples[2].image == data_root / "images_002/images/2_0.png"
    assert task.samples[2].attributes == {"sex": "F", "age": "60", "view": "PA"}
    assert "Not the published data" in task.notes[1]


def test_view_filters_samples(data_root):
    assert [sample.name for sample in ChestXray14("AP").load(data_root).samples] == ["1_1.png"]


def test_chestxray14_passes_conformance_checks(data_root):
    assert_conforms("chestxray14", data=data_root)


def test_inspect_reports_missing_image(data_root):
    (data_root / "images_001/images/1_1.png").unlink()
    assert vlbench.inspect("chestxray14", data=data_root).unusable == {"1_1.png": "no such file"}


def test_load_rejects_missing_split_list(data_root):
    (data_root / "test_list.txt").unlink()
    with pytest.raises(DatasetError, match=r"missing test_list\.txt"):
        ChestXray14().load(data_root)


@pytest.mark.parametrize(
    ("filename", "content", "pattern"),
    [
        ("test_list.txt", "", "line 4: 2_0.png is in neither"),
        ("test_list.txt", "2_0.png\n1_0.png", "1_0.png is in both"),
        ("Data_Entry_2017.csv", LABEL_TABLE.replace("Mass", "Moss"), "'Moss'"),
        ("1_0.png", "a smaller file", "1_0.png .*sizes"),
    ],
)
def test_load_rejects_inconsistent_files(data_root, filename, content, pattern):
    (data_root / filename).write_text(content)
    with pytest.raises(DatasetError, match=pattern):
        ChestXray14().load(data_root)
