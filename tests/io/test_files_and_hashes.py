import hashlib
import os
import shutil
import time

import pytest

from pytest_conformal.io import hashes
from pytest_conformal.io.files import expand_patterns, format_path
from pytest_conformal.io.hashes import (
    ModelIdentity,
    compute_file_sha256,
    compute_model_identity,
    compute_table_digest,
    compute_unordered_hashes,
    get_file_version,
    resolve_model_hash,
)
from support import raises_code


def hash_bytes(data):
    return hashlib.sha256(data).hexdigest()


@pytest.fixture
def directory(tmp_path):
    directory = tmp_path / "my [runs]"
    (directory / "old").mkdir(parents=True)
    for name in ("b.csv", "a.csv", "[a].txt", "a.txt", "._a.csv"):
        (directory / name).write_text(name)
    (directory / "weights.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    return directory


def test_matches_are_sorted_and_literal_name_takes_precedence(directory):
    names = [path.name for path in expand_patterns(["[a].txt", "*.csv"], directory)]
    assert names == ["[a].txt", "a.csv", "b.csv"]


@pytest.mark.parametrize(
    ("patterns", "code", "expected_text"),
    [
        (["bb.csv"], "file-not-found", "'b.csv'"),
        (["nowhere/a.csv"], "file-not-found", "nowhere/a.csv"),
        (["*.npz"], "file-no-match", "*.npz"),
        (["*.csv", "old/../a.csv"], "file-duplicate", "a.csv"),
        (["old"], "file-is-directory", "/*.csv"),
        (["weights.pt"], "file-lfs-pointer", "weights.pt"),
    ],
)
def test_invalid_pattern_is_rejected(directory, patterns, code, expected_text):
    with raises_code(code) as error:
        expand_patterns(patterns, directory)
    assert expected_text in str(error.value)


def test_format_path_is_relative_to_working_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)
    assert format_path(directory / "old" / ".." / "a.csv") == "a.csv"
    assert format_path(directory.parent / "c.csv") == str(directory.parent / "c.csv")


@pytest.mark.parametrize("size", [0, 10, 1 << 16, 200_000])
def test_single_file_digest_is_sha256_of_content(tmp_path, monkeypatch, size):
    monkeypatch.setattr(hashes, "_BLOCK_SIZE", 1 << 16)
    data = os.urandom(size)
    (path := tmp_path / "file").write_bytes(data)
    assert (
        compute_file_sha256(path) == compute_model_identity([path, path]).sha256 == hash_bytes(data)
    )


def test_multiple_file_digest_hashes_sorted_digests(directory):
    lines = sorted(f"{hash_bytes(name)}\n" for name in (b"a.csv", b"b.csv"))
    assert compute_unordered_hashes([directory / "b.csv", directory / "a.csv"])[0] == hash_bytes(
        "".join(lines).encode()
    )


def test_modified_file_is_hashed_again(directory):
    compute_file_sha256(directory / "a.csv")
    (directory / "a.csv").write_text("changed")
    assert compute_file_sha256(directory / "a.csv") == hash_bytes(b"changed")


@pytest.mark.parametrize("block_size", [1, 3, 1 << 20])
def test_crlf_is_normalized_only_in_text(tmp_path, monkeypatch, block_size):
    monkeypatch.setattr(hashes, "_BLOCK_SIZE", block_size)
    path = tmp_path / "file"
    digests = set()
    for text in (b"a,\xb0\n\n1\n", b"a,\xb0\r\n\r\n1\r\n", b"a,\xb0\r\n\n1\n"):
        path.write_bytes(text)
        assert compute_file_sha256(path) == hash_bytes(b"a,\xb0\n\n1\n")
        digests.add(compute_table_digest(path))
    assert len(digests) == 1
    for binary in (b"a\r\nb\0", b"\x01a\r\n", b"a\r\nb\rc", b"a\r"):
        path.write_bytes(binary)
        assert compute_file_sha256(path) == hash_bytes(binary)


def test_blake3_of_empty_file_matches_test_vector(tmp_path):
    (tmp_path / "empty").touch()
    assert compute_table_digest(tmp_path / "empty").startswith(
        "blake3:af1349b9f5f9a1a6a0404dea36dcc949"
    )


def test_file_version_changes_when_content_and_mtime_are_restored(directory):
    original_version = get_file_version(path := directory / "a.csv")
    assert get_file_version(path) == original_version
    time.sleep(0.02)
    path.write_bytes(path.read_bytes())
    os.utime(path, ns=(original_version.mtime_ns, original_version.mtime_ns))
    assert get_file_version(path) != original_version


@pytest.fixture
def model_files(project):
    names = ("m/adapter.py", "m/w.txt", "m/sub/w.txt")
    return [project.write_file(name, f"# {name}\n") for name in names]


def swap_contents(first, second):
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(contents)


def test_model_identity_is_independent_of_location(model_files, project):
    certified = compute_model_identity(model_files, "../m/adapter.py:predict")
    assert certified.function == "adapter.py:predict"
    copy_directory = shutil.copytree(project.root / "m", project.root / "elsewhere")
    paths = [copy_directory / name for name in certified.files]
    assert compute_model_identity(paths, "predict") == certified
    for reference in (paths[::-1], f"{paths[0]}:predict", certified.sha256.upper()):
        assert resolve_model_hash(reference, certified) == certified.sha256
    assert compute_model_identity(model_files[:1]).sha256 == hash_bytes(model_files[0].read_bytes())


@pytest.mark.parametrize("is_format_1", [False, True])
def test_swapped_files_other_function_or_missing_file_do_not_match(model_files, is_format_1):
    certified = compute_model_identity(model_files, "predict")
    if is_format_1:
        model_files[1].write_bytes(b"taken as stored\r\n")
        files = {
            f"../m/{name}": hash_bytes(path.read_bytes())
            for name, path in zip(certified.files, model_files, strict=True)
        }
        lines = "".join(sorted(f"{digest}\n" for digest in files.values()))
        certified = ModelIdentity(hash_bytes(lines.encode()), files, "../m/adapter.py:predict")
    assert resolve_model_hash(model_files, certified) == certified.sha256
    assert resolve_model_hash(f"{model_files[0]}:predict", certified) == certified.sha256
    assert resolve_model_hash(f"{model_files[0]}:other", certified) != certified.sha256
    with raises_code("model-incomplete-files"):
        resolve_model_hash(model_files[::2], certified)
    swap_contents(*model_files[1:])
    assert resolve_model_hash(model_files, certified) != certified.sha256
    assert compute_model_identity(model_files, "predict").sha256 != certified.sha256


def test_format_1_distinguishes_functions_in_one_file(model_files):
    digest = compute_file_sha256(model_files[0])
    certified = ModelIdentity(digest, {"adapter.py": digest}, "adapter.py:other")
    assert resolve_model_hash(f"{model_files[0]}:predict", certified) != digest


def test_repository_relative_path_gets_spec_relative_hint(directory):
    (directory / "specs").mkdir()
    with raises_code("file-not-found") as error:
        expand_patterns(["a.csv"], directory / "specs")
    assert "../a.csv" in str(error.value)
    assert expand_patterns(["../a.csv"], directory / "specs")
