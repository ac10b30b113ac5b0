from pathlib import Path

import pytest

from app.errors import UsageError
from app.utils.files import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_joined_files_lose_the_byte_order_mark_of_each_part(write, encoding):
    data = "\ufeffa\r\n\ufeffb\r\ufeffc\ufeffd".encode(encoding)
    assert read_text(Path(write(data)), "file") == "a\nb\nc\ufeffd"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["", "k", " a", "a: \xe9\u6a21\n"])
def test_a_short_file_reads_in_each_encoding_of_unicode(write, text, encoding):
    assert read_text(Path(write(text.encode(encoding))), "file") == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a\né".encode("cp1252"), "line 2: this is not UTF-8"),
        ("ab".encode("utf-16")[:-1], "line 1: this is not UTF-16"),
    ],
)
def test_another_encoding_is_refused_and_never_misread(write, data, message):
    with pytest.raises(UsageError, match=message):
        read_text(Path(write(data)), "file")
