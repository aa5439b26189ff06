"""Finds and downloads a data set's files: in any subdirectory, gzipped, or in an archive."""

import gzip
import hashlib
import io
import os
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from http.client import HTTPException
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import urlopen

from rich.console import Console
from rich.progress import Progress

from workloads.source import DataError

MAX_FILE_BYTES = 1 << 30
_MAX_DEPTH = 3
_DOWNLOAD_TIMEOUT_SECONDS, _DOWNLOAD_ATTEMPT_COUNT = 30, 3
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")


class Entry(NamedTuple):
    path: Path
    open: Callable[[], Any]


def get_cache_directory(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedcams" / name


def find_files(
    root: Path, layouts: Sequence[Sequence[str]], rank_directory: Callable[[str], int]
) -> dict[str, bytes] | None:
    """Return the contents of the first layout whose files are in one directory under `root`.

    MNIST and Fashion-MNIST share file names, so `rank_directory` scores each lower-case relative
    path: the highest score is used, and a negative one marks another data set.
    """
    if root.is_file() and not _is_archive(root):
        root = root.parent

    def get_sort_key(directory: Path) -> tuple[int, int]:
        return -rank_directory(os.path.relpath(directory, root).lower()), len(directory.parts)

    def read_best_match(entries: Sequence[Entry]) -> dict[str, bytes] | None:
        by_directory: dict[Path, dict[str, Entry]] = {}
        for entry in entries:
            by_directory.setdefault(entry.path.parent, {}).setdefault(
                _normalize_file_name(entry.path), entry
            )
        for directory, layout in product(sorted(by_directory, key=get_sort_key), layouts):
            if get_sort_key(directory)[0] <= 0 and by_directory[directory].keys() >= set(layout):
                # In the archive's order, because a tar.gz can only seek back by starting again.
                contents = {
                    name: _read_entry(e)
                    for name, e in by_directory[directory].items()
                    if name in layout
                }
                return {name: contents[name] for name in layout}
        return None

    paths = list(_iterate_files(root))
    if files := read_best_match([Entry(path, partial(io.FileIO, path)) for path in paths]):
        return files
    first_error = None
    for archive in sorted(filter(_is_archive, paths), key=get_sort_key):
        try:
            with _translate_errors(archive), _open_archive(archive) as entries:
                if files := read_best_match(entries):
                    return files
        except DataError as error:
            first_error = first_error or error  # The archive may be unrelated.
    if first_error:
        raise first_error
    return None


def _is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_ARCHIVE_SUFFIXES)


def _normalize_file_name(path: Path) -> str:
    return path.name.lower().removesuffix(".gz").replace(".idx", "-idx")


def _iterate_files(root: Path) -> Iterator[Path]:
    if root.is_file():
        yield root
    for directory, directories, names in os.walk(root, followlinks=True):
        is_too_deep = len(Path(directory).relative_to(root).parts) >= _MAX_DEPTH
        directories[:] = (
            [] if is_too_deep else sorted(name for name in directories if not name.startswith("."))
        )
        yield from (Path(directory, name) for name in sorted(names))


@contextmanager
def _open_archive(archive: Path) -> Iterator[list[Entry]]:
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            yield [
                Entry(archive / info.filename.lstrip("/"), partial(zipped.open, info))
                for info in zipped.infolist()
                if not info.is_dir()
            ]
    else:
        with tarfile.open(archive) as tarred:
            yield [
                Entry(archive / member.name.lstrip("/"), partial(tarred.extractfile, member))
                for member in tarred
                if member.isfile()
            ]


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, tarfile.TarError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} can't be read: {error}") from error


def _read_entry(entry: Entry) -> bytes:
    with _translate_errors(entry.path), entry.open() as file:
        reader = gzip.GzipFile(fileobj=file) if entry.path.suffix.lower() == ".gz" else file
        content: bytes = reader.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise DataError(f"{entry.path} holds more than {MAX_FILE_BYTES:,} bytes")
    return content


def download_files(files: Sequence[tuple[Sequence[str], str]], directory: Path) -> None:
    """Fetch each file, given as its mirrors' URLs and its MD5, unless `directory` has it."""
    directory.mkdir(parents=True, exist_ok=True)
    names = [urls[0].rpartition("/")[2] for urls, _ in files]
    for name, (urls, md5) in zip(names, files, strict=True):
        if (path := directory / name).is_file() and _compute_md5(path) == md5:
            continue
        for url in list(urls) * _DOWNLOAD_ATTEMPT_COUNT:
            try:
                _download_file(url, md5, path)
                break
            except (OSError, HTTPException) as error:
                reason = error
        else:
            raise DataError(
                f"{url} can't be downloaded ({reason}). Put {', '.join(names)} in {directory}, or "
                "in a directory that you name with data.path"
            ) from reason


def _download_file(url: str, md5: str, path: Path) -> None:
    # `find_files` skips hidden directories, so it never reads a partial download.
    with (
        tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as staging_directory,
        urlopen(url, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response,
        Progress(console=Console(stderr=True)) as progress,
    ):
        task = progress.add_task(f"Downloading {path.name}", total=response.length)
        with (staged_path := Path(staging_directory, path.name)).open("wb") as file:
            while chunk := response.read(1 << 16):
                progress.advance(task, file.write(chunk))
        if _compute_md5(staged_path) != md5:
            raise OSError("its MD5 is not the published one")
        staged_path.replace(path)


def _compute_md5(path: Path) -> str:
    return hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()
