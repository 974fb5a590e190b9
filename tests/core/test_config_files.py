import pytest

from oncontour_core.config_files import read_toml
from oncontour_core.errors import UnusableInput
from tests.support.errors import raises_code


def test_bom_crlf_and_explicit_escapes_are_read(tmp_path):
    text = (
        '# \u201cZürich\u201d\xa0\na = "x\\u00a0"\nb = """\n\tone\n"""\nc = \'\\bx\'\nd = "1\\n2"'
    )
    (tmp_path / "a.toml").write_text(text, "utf-8-sig", newline="\r\n")
    assert read_toml(tmp_path / "a.toml") == {
        "a": "x\xa0",
        "b": "\tone\n",
        "c": r"\bx",
        "d": "1\n2",
    }


@pytest.mark.parametrize(
    ("content", "code", "location"),
    [
        ('a = "hunter2"'.encode("utf-16"), "invalid_encoding", "line 1"),
        ('a = "hunter2"'.encode("utf-16-le"), "invalid_encoding", "line 1"),
        ('\na = "hünter2"'.encode("cp1252"), "invalid_encoding", "line 2"),
        ("\na = \u201chunter2\u201d".encode(), "invalid_toml", "line 2"),
        (b'\n\na = "hunter2', "invalid_toml", "line 3"),
        (rb'a = "C:\Users\hunter2"', "invalid_toml", "line 1"),
        (rb'a = [{ b = "hunter2\temp" }]', "invalid_character", r"a\.0\.b "),
        ('a.b = "hunter2\xa0"'.encode(), "invalid_character", r"a\.b "),
    ],
)
def test_error_names_line_or_key_and_quotes_no_value(tmp_path, content, code, location):
    (tmp_path / "a.toml").write_bytes(content)
    with raises_code(code, UnusableInput, match=location) as caught:
        read_toml(tmp_path / "a.toml")
    assert "nter2" not in str(caught.value)


def test_missing_file_is_refused(tmp_path):
    with raises_code("file_unreadable", UnusableInput, match=r"absent\.toml"):
        read_toml(tmp_path / "absent.toml")
