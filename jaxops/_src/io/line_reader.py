"""Reads the lines of a binary file, and decodes only those that are read one at a time."""

import codecs
from collections.abc import Iterator
from typing import IO

_BATCH_BYTES = 1 << 23


def decode_text(text: bytes) -> str:
    """Replaces invalid UTF-8, since comments may be in any encoding."""
    return text.decode(errors="replace")


class LineReader:
    """Drops a byte order mark, and converts CRLF and CR to LF, as a file in text mode would."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._batch = self._read_batch(0).removeprefix(codecs.BOM_UTF8)
        self._offset = 0

    def read_lines(self) -> Iterator[str]:
        """Yields decoded lines. `read_batches` continues after the last one that was yielded."""
        while self._batch:
            start = self._offset
            self._offset = self._batch.find(b"\n", start) + 1 or len(self._batch)
            if start < self._offset:
                yield decode_text(self._batch[start : self._offset])
            else:
                self._batch, self._offset = self._read_batch(0), 0

    def read_batches(self) -> Iterator[bytes]:
        """Yields the remaining lines in batches that end in a newline, and at least one batch."""
        batch = self._batch[self._offset :] + self._read_batch(_BATCH_BYTES)
        while next_batch := self._read_batch(_BATCH_BYTES):
            yield batch
            batch = next_batch
        # Trailing blank lines, or a missing newline, would select the slower parser.
        yield batch.rstrip() + b"\n"

    def _read_batch(self, byte_count: int) -> bytes:
        """Reads `byte_count` bytes and then up to an LF, so that no CRLF is split."""
        batch = self._file.read(byte_count) + self._file.readline()
        return batch.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in batch else batch
