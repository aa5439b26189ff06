"""Which files in a directory of tables hold the test rows."""

import re
from collections.abc import Sequence
from pathlib import Path

from workloads.data.agreement import format_list, format_list_setting
from workloads.source import DataError

_TRAIN_WORDS = {"train", "training"}
_FILLER_WORDS = {"set", "data", "dataset", "split"}


class AmbiguousTestFilesError(DataError):
    """A file's name may or may not mark it as test data."""


def _split_words(path: Path) -> list[str]:
    return re.findall(r"[^\W_]+", path.stem.lower())


def has_test_word(path: Path) -> bool:
    return "test" in _split_words(path)


def find_training_file(test_file: Path, files: Sequence[Path]) -> Path | None:
    """Return the file that `a_test.csv` is named after: `a_train.csv` or `a.csv`."""
    expected = _split_words(test_file)
    if "test" in expected:
        expected.remove("test")
    for file in files:
        words = _split_words(file)
        if file != test_file and [word for word in words if word not in _TRAIN_WORDS] == expected:
            return file
    return None


def select_test_files(files: Sequence[Path], declared: Sequence[str] | None) -> list[Path]:
    """Return the test files among `files`. `declared` is `data.test_files`.

    Raises:
        DataError: A declared name matches no file.
        AmbiguousTestFilesError: A name such as `blood_test.csv` has two meanings.
    """
    if declared is not None:
        if unmatched := set(declared) - {file.name for file in files}:
            raise DataError(
                f"data.test_files names {format_list(sorted(unmatched))}, and the files are "
                f"{format_list(file.name for file in files)}"
            )
        return [file for file in files if file.name in declared]
    candidates = list(filter(has_test_word, files))
    others = [file for file in files if file not in candidates]
    has_only_train_files = bool(others) and all(_TRAIN_WORDS & {*_split_words(f)} for f in others)
    test_files, ambiguous_files = [], []
    for file in candidates:
        words = [w for w in _split_words(file) if w not in _FILLER_WORDS and not w.isdigit()]
        if _TRAIN_WORDS.intersection(words):
            continue
        if words == ["test"] or has_only_train_files or find_training_file(file, files):
            test_files.append(file)
        elif "test" in (words[0], words[-1]):
            ambiguous_files.append(file.name)
    if ambiguous_files:
        names = [*(file.name for file in test_files), *ambiguous_files]
        raise AmbiguousTestFilesError(
            f"{format_list(ambiguous_files)} may be test or training data: set "
            f"{format_list_setting('data.test_files', names)} or data.test_files=[]"
        )
    return test_files
