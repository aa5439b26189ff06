"""The cohort under which a site has let each round's update be opened: a line for each round."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from storage.tensor_file import name_write_errors, replace_atomically
from strategies.round.secure.client import Opening

_DECODER = msgspec.json.Decoder(tuple[int, Opening])


class OpeningFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._openings: dict[int, Opening] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            # A crash may truncate a line, but then its mask was never revealed.
            with suppress(msgspec.DecodeError):
                self._openings.setdefault(*_DECODER.decode(line))

    def has_openings(self) -> bool:
        return bool(self._openings)

    def get_opening(self, round: int) -> Opening | None:
        return self._openings.get(round)

    def record_opening(self, round: int, opening: Opening) -> None:
        if not self._path.exists():
            replace_atomically(self._path, Path.touch)
        with name_write_errors(self._path), self._path.open("ab") as file:
            file.write(b"\n" + msgspec.json.encode((round, opening)))
            file.flush()
            os.fsync(file.fileno())
        self._openings[round] = opening
