"""Small, valid and deterministic exports: each form of image in each transfer syntax."""

import copy
import io
import itertools
import re
from dataclasses import dataclass
from functools import cache, partial

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels.encoders import RLELosslessEncoder

from oncontour_core.imaging.dicom.encoding import encode_file, make_dataset
from oncontour_core.imaging.geometry import Grid, Mask
from oncontour_core.imaging.phantom.writing import ct_slices
from oncontour_core.imaging.structures.roi import Roi
from oncontour_core.imaging.structures.rtstruct_writer import encode_rtstruct
from oncontour_core.imaging.structures.seg_writer import encode_seg
from tests.mutation import elements
from tests.support import scans

GRID = Grid.regular((5, 9, 21), (31, -120, -407), [(0, 0, 3), (0, 1.1, 0), (0.8, 0, 0)])
NAME, ID = "Überall^Zoë", "SECRET-47"
FORMS = ("CT", "signed CT", "MR", "enhanced CT")

_J2K = partial(imagecodecs.jpeg2k_encode, codecformat="j2k")
_LOSSLESS_JPEG = partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=12)
_JPEG = imagecodecs.jpeg8_decode
CODECS = {
    uid.JPEGBaseline8Bit: (partial(imagecodecs.jpeg8_encode, level=95), _JPEG),
    uid.JPEGExtended12Bit: (partial(imagecodecs.jpeg8_encode, level=95, bitspersample=12), _JPEG),
    uid.JPEGLossless: (partial(_LOSSLESS_JPEG, predictor=4), _JPEG),
    uid.JPEGLosslessSV1: (partial(_LOSSLESS_JPEG, predictor=1), _JPEG),
    uid.JPEGLSLossless: (imagecodecs.jpegls_encode, None),
    uid.JPEGLSNearLossless: (
        partial(imagecodecs.jpegls_encode, level=2),
        imagecodecs.jpegls_decode,
    ),
    uid.JPEG2000Lossless: (partial(_J2K, reversible=True), None),
    uid.JPEG2000: (partial(_J2K, reversible=False, level=60), imagecodecs.jpeg2k_decode),
    **dict.fromkeys(
        (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K),
        (partial(imagecodecs.htj2k_encode, reversible=True), None),
    ),
}
SYNTAXES = (*uid.UncompressedTransferSyntaxes, uid.RLELossless, *CODECS)
KINDS = [
    (form, syntax)
    for form, syntax in itertools.product(FORMS, SYNTAXES)
    if form == "MR" or syntax != uid.JPEGBaseline8Bit
]


@dataclass(frozen=True)
class Sample:
    files: list
    stored_values: np.ndarray
    """(slices, rows, columns): the bits of the pixels as a decoder must give them."""


@cache
def make_image_sample(form, syntax):
    eight_bits = syntax == uid.JPEGBaseline8Bit
    stored_values = np.random.default_rng(2).integers(200, 4000, GRID.shape_zyx, np.uint16)
    stored_values = (stored_values >> 4).astype(np.uint8) if eight_bits else stored_values
    slices = _make_slices()
    if form == "signed CT":
        scans.set_attributes(slices, PixelRepresentation=1, RescaleIntercept=1030)
    if form == "MR":
        scans.set_attributes(
            slices, SOPClassUID=uid.MRImageStorage, Modality="MR", RescaleSlope=1.5
        )
    bits = (8, 8) if eight_bits else (16, 12)
    scans.set_attributes(slices, BitsAllocated=bits[0], BitsStored=bits[1], HighBit=bits[1] - 1)
    streams = [_encode_stream(pixels, syntax) for pixels in stored_values]
    if decode := CODECS.get(syntax, (None, None))[1]:
        stored_values = np.array([decode(stream) for stream in streams])
    if form == "enhanced CT":
        slices, streams = [scans.make_enhanced_ct(slices)], [streams]
    else:
        streams = [[stream] for stream in streams]
    for number, (dataset, frame_streams) in enumerate(zip(slices, streams, strict=True)):
        dataset.SOPInstanceUID = f"1.2.3.4.{number + 10}"
        dataset.file_meta.TransferSyntaxUID = syntax
        dataset.PixelData = (
            encapsulate(frame_streams) if syntax.is_compressed else b"".join(frame_streams)
        )
        dataset["PixelData"].VR = "OB" if syntax.is_compressed else "OW"
    return Sample([elements.parse_file(encode_file(dataset)) for dataset in slices], stored_values)


@cache
def make_referenced_series():
    """The files of the series that the structure sets are drawn on."""
    return [
        elements.encode_file(file)
        for file in make_image_sample("CT", uid.ExplicitVRLittleEndian).files
    ]


@cache
def make_label_sample(form, syntax):
    series = scans.read_series_from_files(make_referenced_series())
    heart, tumour = np.zeros((2, *GRID.shape_zyx), bool)
    heart[0:2, 1:4, 12:19] = tumour[1:4, 2:8, 3:9] = True
    tumour[2, 4, 5] = False
    rois = [Roi("Heart", Mask(heart, GRID)), Roi("GTV", Mask(tumour, GRID))]
    if form == "segmentation":
        content = encode_seg(series, rois, scans.MODEL)
    else:
        content = encode_rtstruct(series, [*rois, Roi("AI_HINT", None)], scans.MODEL)
    dataset = pydicom.dcmread(io.BytesIO(content))
    if form != "segmentation":
        point = {"NumberOfContourPoints": 1, "ContourData": [35.25, -115.5, -401]}
        dataset.ROIContourSequence[2].ContourSequence = [
            make_dataset(ContourGeometricType="POINT", **point)
        ]
        dataset.ApprovalStatus = "REJECTED"
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.walk(_make_deterministic)
    pydicom.dcmwrite(file := io.BytesIO(), copy.deepcopy(dataset), enforce_file_format=True)
    return elements.parse_file(file.getvalue())


def _make_deterministic(_dataset, element):
    if element.VR == "UI" and re.fullmatch(r"2\.25\.\d{9,}|1\.2\.826\..*", element.value):
        element.value = "2.25.77"
    elif element.VR in ("DA", "TM") and element.value and element.keyword != "PatientBirthDate":
        element.value = {"DA": "20200102", "TM": "030405"}[element.VR]


def _make_slices():
    slices = scans.set_attributes(
        ct_slices(scans.make_noise_image(GRID)),
        SpecificCharacterSet="ISO_IR 100",
        PatientName=NAME,
        PatientID=ID,
        PatientBirthDate="19470203",
        StudyInstanceUID="1.2.3.1",
        SeriesInstanceUID="1.2.3.2",
        FrameOfReferenceUID="1.2.3.3",
        DeidentificationMethodCodeSequence=[make_dataset(CodeValue="113100")],
        RescaleType="HU",
        LossyImageCompression="00",
    )
    for dataset in slices:
        dataset.add_new("PixelPaddingValue", "US", 0)
        dataset.private_block(0x0029, "MAKER", create=True).add_new(0x10, "OB", bytes(range(24)))
        dataset.walk(_make_deterministic)
    return slices


def _encode_stream(pixels, syntax):
    if syntax in CODECS:
        return bytes(CODECS[syntax][0](pixels))
    if syntax == uid.RLELossless:
        return RLELosslessEncoder.encode(
            pixels,
            rows=len(pixels),
            columns=pixels.shape[1],
            samples_per_pixel=1,
            number_of_frames=1,
            bits_allocated=16,
            bits_stored=16,
            pixel_representation=0,
            photometric_interpretation="MONOCHROME2",
            encoding_plugin="pydicom",
        )
    return pixels.astype(">u2" if syntax == uid.ExplicitVRBigEndian else "<u2").tobytes()
