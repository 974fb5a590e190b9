import pytest

from oncontour_core.csv_io import decode_csv, encode_csv
from oncontour_core.errors import UnusableInput
from tests.support.errors import raises_code

CONTENT = encode_csv(["case", "dice"], [{"case": "=A", "dice": 0.5}])


def test_formula_is_escaped_and_round_trips_without_empty_rows():
    assert "case,dice\r\n'=A,0.5\r\n".encode("utf-8-sig") == CONTENT
    rows = decode_csv(CONTENT + b",\r\n", required_columns=["case"])
    assert rows == [{"case": "=A", "dice": "0.5"}]


@pytest.mark.parametrize("delimiter", [b";", b"\t"])
def test_another_delimiter_is_refused(delimiter):
    with raises_code("missing_column", UnusableInput):
        decode_csv(CONTENT.replace(b",", delimiter).replace(b".", b","), required_columns=["case"])
