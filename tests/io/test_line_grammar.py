import itertools
import re

import pytest

from jaxops._src.io import line_grammar
from jaxops._src.io.line_grammar import Token, count_matching_lines

PATTERNS = {
    Token.UNSIGNED: r"\d+",
    Token.INTEGER: r"-?\d+",
    Token.REAL: r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?",
}


@pytest.mark.parametrize("token", Token)
def test_short_words_match_as_in_a_regular_expression(token):
    for length in range(6 if token is Token.REAL else 4):
        for word in map("".join, itertools.product("1-+.e", repeat=length)):
            expected = 1 if re.fullmatch(PATTERNS[token], word) else None
            assert count_matching_lines(f"{word}\n".encode(), [token]) == expected, word


@pytest.mark.parametrize("padding", range(0, 64, 7))
def test_one_invalid_byte_is_detected_at_any_offset(padding, monkeypatch):
    monkeypatch.setattr(line_grammar, "_BLOCK_BYTES", 100)
    tokens = Token.UNSIGNED, Token.REAL
    text = b" " * padding + b"12345\t -1.2345678901234567E+123 \n" * 5
    assert count_matching_lines(text, tokens) == 5
    for offset in range(len(text)):
        assert count_matching_lines(text[:offset] + b"," + text[offset + 1 :], tokens) is None


@pytest.mark.parametrize(
    "text", [b"1 2", b"1\n", b"1 2 3\n", b"1 2\n\n", b"1\n2 3 4\n", b"1 2\0\n", b"1-2\n"]
)
def test_each_line_needs_exactly_its_tokens_and_a_newline(text):
    assert count_matching_lines(text, [Token.UNSIGNED, Token.INTEGER]) is None
