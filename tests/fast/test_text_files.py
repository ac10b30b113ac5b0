from pathlib import Path

import pytest

from app.errors import UsageError
from app.utils.files import decode_text

PATH = Path("prompts.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_joined_files_lose_the_byte_order_mark_of_each_part(encoding):
    data = "\ufeffa\r\n\ufeffb\r\ufeffc\ufeffd".encode(encoding)
    assert decode_text(data, PATH, "workload") == "a\nb\nc\ufeffd"


def test_line_ends_can_be_kept_for_quoted_cells():
    data = '\ufeffprompt\r\n"a\rb"\r\n'.encode()
    assert decode_text(data, PATH, "workload", keep_cr=True) == 'prompt\r\n"a\rb"\r\n'


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a\né".encode("cp1252"), "line 2: this is not UTF-8"),
        ("ab".encode("utf-16")[:-1], "line 1: this is not UTF-16"),
        *((" a".encode(name), "as UTF-8") for name in ("utf-16-le", "utf-16-be", "utf-32")),
    ],
)
def test_another_encoding_is_refused_and_never_misread(data, message):
    with pytest.raises(UsageError, match=message):
        decode_text(data, PATH, "workload")
