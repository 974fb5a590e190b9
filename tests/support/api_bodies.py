"""Schemathesis strategies for the bodies that it cannot generate from the OpenAPI document."""

import schemathesis
from hypothesis import strategies as st

from oncontour_core.imaging.phantom.writing import encode_file
from tests.support import scans

MULTIPART = 'multipart/related; type="application/dicom"'

_slices = scans.ct_slices(scans.make_noise_image(slice_count=2))
_files = [
    encode_file(dataset)
    for dataset in (*_slices, scans.make_hint_structure_set(_slices, [(0, 0, 0)]))
]


@st.composite
def draw_dicom_objects(draw):
    content = draw(st.sampled_from(_files))
    start = draw(st.integers(0, len(content)))
    replacement = draw(st.binary(max_size=8))
    return content[:start] + replacement + content[start + len(replacement) :]


def encode_multipart(parts):
    return b"".join(b"--part\r\n\r\n%s\r\n" % part for part in parts) + b"--part--"


schemathesis.openapi.media_type("application/dicom", draw_dicom_objects())
schemathesis.openapi.media_type(
    MULTIPART, st.lists(draw_dicom_objects(), max_size=3).map(encode_multipart)
)
