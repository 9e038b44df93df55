"""The encoding of text files that users save."""

import pytest

from firstfault._base import encoding

TEXTS = ["x\n1\n", "€;%\n1;2\n", "Zoë,Müller\n1\u00a0234,2\n", "a.png\0b.png\0", "a,b\n\x1b[0m,1\n\x1a", "£,°\n1,2\n"]
BEYOND_WINDOWS_1252 = ["名前,値\n太郎,1\n", "a;b\n\u22121 234,5;∞\n", "a,b\n😀,1\n", "имя,вес\nЯ,1\n"]


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_comes_back_as_it_was_saved(codec):
    for text in TEXTS + BEYOND_WINDOWS_1252 * (codec != "cp1252"):
        content = text.encode(codec)
        assert content.decode(encoding.detect(content, ["cp1252"])) == text


@pytest.mark.parametrize("codec", ["utf-8", "utf-16"])
def test_the_sample_may_end_inside_a_character(codec):
    text = "".join(BEYOND_WINDOWS_1252) * 3
    content = text.encode(codec)
    for size in range(40, len(content)):
        assert content.decode(encoding.detect(content[:size], ["cp1252"])) == text


def test_bytes_that_fit_no_codec_are_taken_for_utf_8():
    assert encoding.detect(b"caf\xe9.png\nb.png\n") == encoding.detect(b"") == "utf-8-sig"
