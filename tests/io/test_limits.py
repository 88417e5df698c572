"""Tests that oversized files are rejected by a process with too little memory to load them."""

import gzip
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pytest
import tifffile
from PIL import Image
from pyarrow import parquet

from tests.io.image_factories import create_dicom, save_dicom

# Passes each file to the vlbench function that its parent directory is named after.
READER_SCRIPT = """
import resource, sys
from pathlib import Path
import openpyxl, pyarrow.parquet, tifffile, vlbench, vlbench.io.images.dicom

process_status = Path("/proc/self/status").read_text()
data_segment_bytes = int(process_status.split("VmData:")[1].split()[0]) << 10
limit_bytes = data_segment_bytes + (100 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (limit_bytes, limit_bytes))
for path in sorted(Path(sys.argv[1]).glob("*/*")):
    try:
        getattr(vlbench, path.parent.name)(path)
    except vlbench.VlbenchError as error:
        print(path.name, type(error).__name__, error)
"""
EXPECTED_ERRORS = {
    "a.png": ("DatasetError", "80,000,000 pixels"),
    "a.tif": ("DatasetError", "80,000,000 pixels"),
    "a.dcm": ("DatasetError", "80,000,000 pixels"),
    "rows.csv": ("DatasetError", "1,000,000 rows"),
    "cells.csv.gz": ("DatasetError", "1,000,000 rows"),
    "a.parquet": ("DatasetError", "1,000,000 rows"),
    "a.xlsx": ("DatasetError", "100 MiB"),
    "a.zip": ("DownloadError", "200 times"),
    "a.tar": ("DownloadError", "200 times"),
    "header.tar": ("DownloadError", "1,048,576 bytes"),
}


def write_oversized_images(directory):
    directory.mkdir()
    Image.new("1", (9000, 9000)).save(directory / "a.png")
    tifffile.imwrite(directory / "a.tif", shape=(9000, 9000), dtype=np.uint16)
    save_dicom(
        directory / "a.dcm", create_dicom(np.zeros((2, 2), np.uint16), Rows=60_000, Columns=60_000)
    )


def write_oversized_zip(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("zeros", bytes(257 << 20))


def write_oversized_tables(directory):
    directory.mkdir()
    (directory / "rows.csv").write_text("path,label\n" + "a.png,edema\n" * 1_000_001)
    (directory / "cells.csv.gz").write_bytes(gzip.compress((b"0," * 999 + b"0\n") * 20_001, 1))
    parquet.write_table(pa.table({"path": np.zeros(1_000_001, np.int8)}), directory / "a.parquet")
    write_oversized_zip(directory / "a.xlsx")


def write_oversized_archives(directory):
    directory.mkdir()
    write_oversized_zip(directory / "a.zip")
    for file_name, member_type in (("a.tar", tarfile.REGTYPE), ("header.tar", tarfile.XHDTYPE)):
        member = tarfile.TarInfo("large")
        member.size = 4 << 30
        member.type = member_type
        (directory / file_name).write_bytes(member.tobuf() + bytes(10240))


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit requires Linux")
def test_readers_reject_oversized_files_within_100_mib(tmp_path):
    write_oversized_images(tmp_path / "read_image")
    write_oversized_tables(tmp_path / "read_table")
    write_oversized_archives(tmp_path / "unpack")

    process = subprocess.run(
        [sys.executable, "-c", READER_SCRIPT, tmp_path], capture_output=True, text=True
    )

    assert process.returncode == 0, process.stderr
    error_by_file_name = dict(line.split(" ", 1) for line in process.stdout.splitlines())
    for file_name, (expected_type, expected_limit) in EXPECTED_ERRORS.items():
        assert error_by_file_name[file_name].startswith(expected_type)
        assert expected_limit in error_by_file_name[file_name]
