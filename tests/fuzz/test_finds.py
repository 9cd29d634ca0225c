"""Texts on which the parsers must keep their properties: edge cases, and the fuzzer's finds."""

import pytest

from tests.fuzz import properties

TEXTS = [
    "",
    " +1 ,\u3000015\n",
    "1,\x1c2",
    "1,\udc80",
    "[[0],[0,0]]#\r[",
    "[[00]]",
    "[[1e999]]",
    "1e999:1",
    "[[1e999, 1]]",
    'a,"b\n1,2',
    ",\n,1",
    "0,5;0,25",
    "Width;ms\n1;2,5",
]


@pytest.mark.parametrize("parser", ["shape", "choices", "files"])
@pytest.mark.parametrize("text", TEXTS, ids=ascii)
def test_a_text_is_read_rightly_or_refused(parser, text):
    getattr(properties, parser)(text)
