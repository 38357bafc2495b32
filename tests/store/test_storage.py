import pytest

from farm.errors import FarmError
from farm.store.storage import FORMAT, MARKER, Storage, store_path
from tests.helpers import contents


def test_a_commit_that_fails_leaves_the_old_file_and_no_other(root):
    storage = Storage.create(root)
    storage.write_bytes("a/b", b"old")
    for name in ("a/b", "a/c"):
        with pytest.raises(KeyboardInterrupt), storage.commit(name) as file:
            file.write(b"half" * 4_000_000)
            assert storage.entries("a") == ["a/b"]
            raise KeyboardInterrupt
    assert [entry.name for entry in storage.walk()] == ["a/b", MARKER]
    assert storage.read_bytes("a/b") == b"old"


def test_an_address_with_a_key_is_refused_and_not_repeated():
    with pytest.raises(FarmError, match="AWS_") as refusal:
        store_path("s3://AKIA:secret@bucket/farm")
    assert "secret" not in str(refusal.value)


def test_an_absent_bucket_is_reported_in_one_line(bucket):
    with pytest.raises(FarmError, match="There is no store"):
        Storage.open(f"{bucket}-absent/farm")


def test_a_store_of_a_newer_format_is_refused(tmp_path):
    (tmp_path / MARKER).write_text(f'{{"format": {FORMAT + 1}}}')
    with pytest.raises(FarmError, match="Upgrade probe-farm"):
        Storage.create(tmp_path)


def test_a_folder_with_other_files_is_not_made_a_store(tmp_path):
    (tmp_path / "thesis.tex").write_text("")
    with pytest.raises(FarmError, match="holds other files"):
        Storage.create(tmp_path)
    assert list(contents(tmp_path)) == [tmp_path / "thesis.tex"]


def test_the_default_store(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FARM_STORE", "~/named")
    assert store_path("~/given") == tmp_path / "given"
    assert store_path(None) == tmp_path / "named"
    monkeypatch.delenv("FARM_STORE")
    assert store_path(None) == tmp_path / "farm-store"
