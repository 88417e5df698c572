"""Tests of `unpack` on valid, unsafe, corrupt and oversized archives."""

import io
import re
import stat
import tarfile
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

from tests.io.remote.cache_files import list_nonempty_files
from vlbench import DownloadError, OutputError, unpack
from vlbench.io.remote import archives

INCOMPRESSIBLE_CONTENT = np.random.default_rng(0).bytes(300_000)


def create_zip(path, content_by_name, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for member_name, content in content_by_name.items():
            archive.writestr(member_name, content)
    return path


def create_tar(path, content_by_name, tar_format=tarfile.PAX_FORMAT, **member_attributes):
    with tarfile.open(path, "w:gz", format=tar_format) as archive:
        for member_name, content in content_by_name.items():
            member = tarfile.TarInfo(member_name)
            member.size = len(content)
            for attribute_name, value in member_attributes.items():
                setattr(member, attribute_name, value)
            archive.addfile(member, io.BytesIO(content))
    return path


@pytest.fixture(params=[create_zip, create_tar], ids=["zip", "tar"])
def create_archive(request):
    return request.param


def test_unpack_reuses_directory_until_a_file_is_missing(tmp_path, create_archive):
    archive_path = create_archive(tmp_path / "archive", {"./x/y.txt": b"1", "x\\z.txt": b"2"})
    extracted_path = unpack(archive_path) / "x/y.txt"
    inode = extracted_path.stat().st_ino
    assert (unpack(archive_path) / "x/y.txt").stat().st_ino == inode

    extracted_path.unlink()
    paths = list_nonempty_files(unpack(archive_path))
    assert paths == [extracted_path, extracted_path.with_name("z.txt")]
    assert [path.read_bytes() for path in paths] == [b"1", b"2"]


def test_unpack_skips_empty_directories(tmp_path):
    zip_path = create_zip(tmp_path / "a.zip", {"empty/": b""})
    tar_path = create_tar(tmp_path / "a.tar", {"empty": b""}, type=tarfile.DIRTYPE)
    assert list(unpack(zip_path).iterdir()) == []
    assert list(unpack(tar_path).iterdir()) == []


def test_unpack_ignores_tar_permissions_and_timestamps(tmp_path):
    archive_path = create_tar(tmp_path / "archive", {"file": b"1"}, mode=0o755, mtime=0)
    file_stat = (unpack(archive_path) / "file").stat()
    assert not file_stat.st_mode & stat.S_IXUSR
    assert file_stat.st_mtime > 0


@pytest.mark.parametrize(
    "name_template", ["../out", "x/../../out", "..\\out", "C:/out", "{tmp_path}/out"]
)
def test_unpack_rejects_path_outside_directory(tmp_path, cache, create_archive, name_template):
    member_name = name_template.format(tmp_path=tmp_path)
    archive_path = create_archive(tmp_path / "archive", {"valid": b"1", member_name: b"2"})
    with pytest.raises(DownloadError, match=re.escape(f"'{member_name}'")):
        unpack(archive_path)
    assert list_nonempty_files(cache) == []
    assert list_nonempty_files(tmp_path) == [archive_path]


def test_unpack_rejects_zip_symlink(tmp_path):
    member = zipfile.ZipInfo("shortcut")
    member.external_attr = stat.S_IFLNK << 16
    with pytest.raises(DownloadError, match="'shortcut'"):
        unpack(create_zip(tmp_path / "archive", {member: str(tmp_path)}))


@pytest.mark.parametrize("link_template", ["{tmp_path}", "sibling"])
@pytest.mark.parametrize("member_type", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_unpack_rejects_special_tar_member(tmp_path, member_type, link_template):
    link_target = link_template.format(tmp_path=tmp_path)
    archive_path = create_tar(
        tmp_path / "archive", {"special": b""}, type=member_type, linkname=link_target
    )
    with pytest.raises(DownloadError, match="'special'"):
        unpack(archive_path)


def test_unpack_rejects_zip_compression_other_than_deflate(tmp_path):
    archive_path = create_zip(tmp_path / "archive", {"file": b"1"}, zipfile.ZIP_BZIP2)
    with pytest.raises(DownloadError, match=f"method {zipfile.ZIP_BZIP2}"):
        unpack(archive_path)


@pytest.mark.parametrize("corruption", ["truncation", "bit-flip", "html"])
def test_corrupt_archive_leaves_no_files(tmp_path, cache, create_archive, corruption):
    content_by_name = {"first": b"1", "second": INCOMPRESSIBLE_CONTENT}
    archive_path = create_archive(tmp_path / "scans.bin", content_by_name)
    content = archive_path.read_bytes()
    content_by_corruption = {
        "truncation": content[:9000],
        "bit-flip": content[:9000] + bytes([content[9000] ^ 1]) + content[9001:],
        "html": b"<html>",
    }
    archive_path.write_bytes(content_by_corruption[corruption])
    with pytest.raises(DownloadError, match=r"scans\.bin"):
        unpack(archive_path)
    assert list_nonempty_files(cache) == []


def test_unpack_rejects_member_without_file_name(tmp_path, create_archive):
    with pytest.raises(DownloadError, match=r"scans\.bin"):
        unpack(create_archive(tmp_path / "scans.bin", {".": b"1"}))


@pytest.mark.parametrize("limit_name", ["MAX_FILES", "MAX_BYTES"])
def test_unpack_enforces_limits(tmp_path, monkeypatch, create_archive, limit_name):
    monkeypatch.setattr(archives, limit_name, 2)
    small_archive = create_archive(tmp_path / "small", dict.fromkeys("xy", b"1"))
    large_archive = create_archive(tmp_path / "large", dict.fromkeys("xyz", b"1"))
    assert len(list_nonempty_files(unpack(small_archive))) == 2
    with pytest.raises(DownloadError, match="3 files and 3 bytes"):
        unpack(large_archive)


def test_size_limit_includes_sparse_regions_beyond_declared_size(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_BYTES", 100)
    pax_headers = {"GNU.sparse.map": "0,500", "GNU.sparse.size": "1"}
    archive_path = create_tar(tmp_path / "archive", {"file": bytes(500)}, pax_headers=pax_headers)
    with pytest.raises(DownloadError, match="500 bytes"):
        unpack(archive_path)


@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_unpack_limits_tar_header_size(tmp_path, tar_format):
    long_name = "x" * 200
    archive_path = create_tar(tmp_path / "valid", {long_name: b"1"}, tar_format)
    assert (unpack(archive_path) / long_name).read_bytes() == b"1"

    archive_path = create_tar(tmp_path / "invalid", {"a": b"1", "x" * (2 << 20): b"2"}, tar_format)
    with pytest.raises(DownloadError, match="1,048,576 bytes"):
        unpack(archive_path)


def test_unpack_checks_free_disk_space(tmp_path, monkeypatch, create_archive):
    monkeypatch.setattr(archives.shutil, "disk_usage", lambda _: SimpleNamespace(free=2))
    with pytest.raises(OutputError, match="2 free bytes"):
        unpack(create_archive(tmp_path / "archive", {"file": b"123"}))
