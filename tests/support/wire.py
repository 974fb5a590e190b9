"""An SCU on a raw socket, for malformed messages and for data sets larger than memory."""

import io
import socket
import struct

from pydicom import uid
from pynetdicom import build_context
from pynetdicom.dsutils import decode, encode
from pynetdicom.pdu import A_ASSOCIATE_RQ
from pynetdicom.pdu_primitives import A_ASSOCIATE, MaximumLengthNotification

from oncontour_core.imaging.dicom.encoding import make_dataset

ACCEPTED, REJECTED, DATA, RELEASED, ABORTED, CLOSED = 2, 3, 4, 6, 7, None
FRAGMENT_BYTES = 2**20 - 6


class RawScu(socket.socket):
    def __init__(self, port, *, max_pdu_bytes=0):
        super().__init__()
        self.settimeout(120)
        self.connect(("127.0.0.1", port))
        request, max_length = A_ASSOCIATE(), MaximumLengthNotification()
        request.application_context_name = "1.2.840.10008.3.1.1.1"
        request.calling_ae_title, request.called_ae_title = "SCANNER", "ONCONTOUR"
        context = build_context(uid.CTImageStorage, uid.ImplicitVRLittleEndian)
        context.context_id, max_length.maximum_length_received = 1, max_pdu_bytes
        request.presentation_context_definition_list, request.user_information = (
            [context],
            [max_length],
        )
        self.sendall(A_ASSOCIATE_RQ(request).encode())
        self.association_response = self.read_pdu()

    def read_pdu(self):
        """Return the next PDU's type and body, or `CLOSED`."""
        try:
            pdu_type, size = struct.unpack(">BxL", self._read_exactly(6))
        except (struct.error, ConnectionResetError):
            return CLOSED, b""
        return pdu_type, self._read_exactly(size)

    def send_fragment(self, control, content, context_id=1):
        size = len(content)
        self.sendall(
            struct.pack(">BxLLBB", DATA, size + 6, size + 2, context_id, control) + content
        )

    def send_store_command(self, dataset, **overrides):
        self.send_fragment(3, encode_store_command(dataset, **overrides))

    def send_c_store(self, dataset, *, padding_bytes=0, fragment_bytes=FRAGMENT_BYTES):
        """Send `dataset` followed by `padding_bytes` streamed zeros, and return the response."""
        self.send_store_command(dataset)
        self.send_fragment(0, encode_data_set(dataset))
        zeros = bytes(fragment_bytes)
        for start in range(0, padding_bytes, fragment_bytes):
            self.send_fragment(0, zeros[: padding_bytes - start])
        self.send_fragment(2, b"")
        return self.read_response()

    def read_response(self):
        content, self.response_pdu_sizes = b"", []
        while True:
            pdu_type, body = self.read_pdu()
            assert pdu_type == DATA
            content += body[6:]
            self.response_pdu_sizes.append(len(body))
            if body[5] == 3:
                return decode(io.BytesIO(content), True, True)

    def release(self):
        self.sendall(struct.pack(">BxL4x", 5, 4))
        assert self.read_pdu()[0] == RELEASED

    def _read_exactly(self, size):
        content = b""
        while len(content) < size and (chunk := self.recv(size - len(content))):
            content += chunk
        return content


def encode_store_command(dataset, **overrides):
    values = {
        "AffectedSOPClassUID": dataset.SOPClassUID,
        "CommandField": 1,
        "MessageID": 7,
        "Priority": 0,
        "CommandDataSetType": 0,
        "AffectedSOPInstanceUID": dataset.SOPInstanceUID,
    }
    return encode(make_dataset(**values | overrides), True, True)


def encode_data_set(dataset):
    return encode(dataset, True, True)
