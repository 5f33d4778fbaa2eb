"""Checks that each line of a text holds exactly the expected numbers, for all lines at once.

Each character class is a bit mask with one bit for each byte of the text. Another mask holds one
cursor for each line. A step of the grammar advances all cursors and clears those that do not match,
so the text is valid if a cursor arrives at every newline.
"""

import enum
import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

type BitMask = NDArray[np.uint64]

# Small enough to stay in cache, and large enough that threads rarely wait for the GIL.
_BLOCK_BYTES = 1 << 20


class Token(enum.Enum):
    """A form of number that SciPy's parser consumes to its last character."""

    UNSIGNED = enum.auto()  # 15
    INTEGER = enum.auto()  # -15
    REAL = enum.auto()  # -15, 1.5, 1., .5, 1.5e-3


def count_matching_lines(text: bytes, tokens: Sequence[Token]) -> int | None:
    """Returns the line count if every line is `tokens` and a newline, and otherwise None.

    Spaces and tabs separate the tokens. A run of 64 digits or spaces may give None for valid text.
    """
    if not text.endswith(b"\n"):
        return None
    offsets = [0]
    while offsets[-1] < len(text):
        offsets.append(text.find(b"\n", offsets[-1] + _BLOCK_BYTES) + 1 or len(text))
    if len(offsets) == 2:
        return _match_block(text, tokens, 0, len(text))
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        match_range = functools.partial(_match_block, text, tokens)
        counts = list(pool.map(match_range, offsets, offsets[1:]))
    return None if None in counts else sum(filter(None, counts))


def _match_block(text: bytes, tokens: Sequence[Token], start: int, end: int) -> int | None:
    characters = np.frombuffer(text, np.uint8)[start:end]

    def find_characters(symbols: bytes) -> BitMask:
        present = [symbol for symbol in symbols if text.find(symbol, start, end) >= 0]
        if not present:
            return np.zeros(_count_words(characters.size), np.uint64)
        return functools.reduce(np.bitwise_or, (_pack_bits(characters == x) for x in present))

    digit = _pack_bits(characters - ord("0") < 10)  # Lower codes wrap around in uint8.
    blank, newline = find_characters(b" \t"), find_characters(b"\n")

    def match_token(cursors: BitMask, token: Token) -> BitMask:
        if token is Token.UNSIGNED:
            return _match_one_or_more(cursors, digit)
        minus = find_characters(b"-")
        cursors = _match_optional(cursors, minus)
        after_digits = _match_one_or_more(cursors, digit)
        if token is Token.INTEGER:
            return after_digits
        point, exponent = find_characters(b"."), find_characters(b"eE")
        after_mantissa = _match_zero_or_more(_match_optional(after_digits, point), digit)
        after_mantissa |= _match_one_or_more(_advance(cursors & point), digit)
        sign = find_characters(b"+") | minus
        after_sign = _match_optional(_advance(after_mantissa & exponent), sign)
        return (after_mantissa & ~exponent) | _match_one_or_more(after_sign, digit)

    line_starts = _advance(newline)
    line_starts[0] |= 1
    cursors = match_token(_match_zero_or_more(line_starts, blank), tokens[0])
    for token in tokens[1:]:
        cursors = match_token(_match_one_or_more(cursors, blank), token)
    if not np.array_equal(_match_zero_or_more(cursors, blank), newline):
        return None
    return int(np.bitwise_count(newline).sum())


def _count_words(bit_count: int) -> int:
    return -(-bit_count // 64)


def _pack_bits(flags: NDArray[np.bool_]) -> BitMask:
    packed = np.packbits(flags, bitorder="little")
    packed.resize(8 * _count_words(flags.size), refcheck=False)
    return packed.view("<u8")


def _advance(cursors: BitMask) -> BitMask:
    shifted = cursors << 1
    shifted[1:] |= cursors[:-1] >> 63
    return shifted


def _match_optional(cursors: BitMask, mask: BitMask) -> BitMask:
    matched = cursors & mask
    return (cursors ^ matched) | _advance(matched)


def _match_zero_or_more(cursors: BitMask, mask: BitMask) -> BitMask:
    """Adding a cursor to a run of ones carries it to the first bit after the run.

    A carry crosses only one word boundary, so a longer run clears its cursor.
    """
    total = cursors + mask
    total[1:] += total[:-1] < mask[:-1]
    return total & ~mask


def _match_one_or_more(cursors: BitMask, mask: BitMask) -> BitMask:
    return _match_zero_or_more(cursors & mask, mask)
