"""Decodes C-STORE and C-ECHO requests (PS3.7 9.3.1 and 9.3.5), and encodes their responses."""

import io
import struct
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from pydicom.filereader import data_element_generator
from pynetdicom.association import Association
from pynetdicom.pdu_primitives import P_DATA

from oncontour_core.imaging.dicom.encoding import (
    IMPLEMENTATION_CLASS_UID,
    encode_element,
    encode_text,
)
from oncontour_service.intake.instance_receiver import SUCCESS, InstanceReceiver

_COMMAND_BIT, _LAST_BIT = 0x01, 0x02  # of the message control header, PS3.8 E.2
_PDV_HEADER_BYTES = 6
_DEFAULT_PDU_BYTES = 2**16
_MAX_COMMAND_BYTES = 2**14
_MAX_COMMENT_BYTES = 64

# The tags of a command set, PS3.7 E.1
_GROUP_LENGTH = 0x0000
_SOP_CLASS_UID, _COMMAND_FIELD, _MESSAGE_ID, _RESPONDED_MESSAGE_ID = 0x0002, 0x0100, 0x0110, 0x0120
_DATA_SET_TYPE, _STATUS, _ERROR_COMMENT, _SOP_INSTANCE_UID = 0x0800, 0x0900, 0x0902, 0x1000
_C_STORE, _C_ECHO, _NO_DATA_SET = b"\x01\x00", b"\x30\x00", b"\x01\x01"


class DimseRequestHandler:
    """Streams each C-STORE data set of `association` to `receiver`, and returns its status."""

    def __init__(self, association: Association, receiver: InstanceReceiver) -> None:
        self._association = association
        self._receiver = receiver
        self._command = b""
        self._pending_store: tuple[int, dict[int, bytes]] | None = None
        """The presentation context ID and the command whose data set is being received."""

    def handle_p_data(self, primitive: P_DATA) -> None:
        """Process the fragments. Raises on a malformed request, or one for any other service."""
        for context_id, fragment in primitive.presentation_data_value_list:
            header = fragment[0]
            handle = self._handle_command if header & _COMMAND_BIT else self._handle_data_set
            handle(context_id, memoryview(fragment)[1:], is_last=bool(header & _LAST_BIT))

    @cached_property
    def _transfer_syntaxes(self) -> dict[int | None, str]:
        contexts = self._association.accepted_contexts
        return {context.context_id: context.transfer_syntax[0] for context in contexts}

    def _handle_command(self, context_id: int, fragment: memoryview, *, is_last: bool) -> None:
        self._command += fragment
        if self._pending_store or len(self._command) > _MAX_COMMAND_BYTES:
            raise ValueError("the command interrupts a data set, or is too long")
        if not is_last:
            return
        elements: Any = data_element_generator(io.BytesIO(self._command), True, True)
        request = {int(element.tag): element.value or b"" for element in elements}
        self._command = b""
        transfer_syntax = self._transfer_syntaxes[context_id]
        has_data_set = request[_DATA_SET_TYPE] != _NO_DATA_SET
        if request[_COMMAND_FIELD] == _C_ECHO and not has_data_set:
            self._send_response(context_id, request, SUCCESS)
        elif request[_COMMAND_FIELD] == _C_STORE and has_data_set:
            self._pending_store = (context_id, request)
            self._receiver.write(_encode_file_header(request, transfer_syntax))
        else:
            raise ValueError("the request is neither a C-STORE nor a C-ECHO")

    def _handle_data_set(self, context_id: int, fragment: memoryview, *, is_last: bool) -> None:
        if self._pending_store is None or self._pending_store[0] != context_id:
            raise ValueError("the data set follows no C-STORE command in its presentation context")
        self._receiver.write(fragment)
        if is_last:
            (_, request), self._pending_store = self._pending_store, None
            result = self._receiver.finish_instance()
            self._send_response(context_id, request, result.status, result.comment)

    def _send_response(
        self, context_id: int, request: Mapping[int, bytes], status: int, comment: str = ""
    ) -> None:
        remaining = _encode_response(request, status, comment)
        pdu_bytes = self._association.requestor.maximum_length or _DEFAULT_PDU_BYTES
        fragment_bytes = max(pdu_bytes - _PDV_HEADER_BYTES, 1)
        while remaining:
            fragment, remaining = remaining[:fragment_bytes], remaining[fragment_bytes:]
            header = _COMMAND_BIT if remaining else _COMMAND_BIT | _LAST_BIT
            primitive = P_DATA()
            primitive.presentation_data_value_list.append((context_id, bytes([header]) + fragment))
            self._association.dul.send_pdu(primitive)


def _encode_response(request: Mapping[int, bytes], status: int, comment: str) -> bytes:
    """Return the command set that responds to `request`, in Implicit VR Little Endian."""
    values = {
        _SOP_CLASS_UID: _pad_uid(request[_SOP_CLASS_UID]),
        _COMMAND_FIELD: request[_COMMAND_FIELD][:1] + b"\x80",
        _RESPONDED_MESSAGE_ID: request[_MESSAGE_ID],
        _DATA_SET_TYPE: _NO_DATA_SET,
        _STATUS: struct.pack("<H", status),
        _ERROR_COMMENT: encode_text(comment.replace("\\", "/")[:_MAX_COMMENT_BYTES]),
        _SOP_INSTANCE_UID: _pad_uid(request.get(_SOP_INSTANCE_UID, b"")),
    }
    body = b"".join(encode_element(tag, value) for tag, value in values.items() if value)
    return encode_element(_GROUP_LENGTH, struct.pack("<L", len(body))) + body


def _encode_file_header(request: Mapping[int, bytes], transfer_syntax: str) -> bytes:
    """Return the preamble and the File Meta Information, PS3.10 7.1."""
    uids = {
        0x02: request[_SOP_CLASS_UID],
        0x03: request[_SOP_INSTANCE_UID],
        0x10: transfer_syntax.encode(),
        0x12: IMPLEMENTATION_CLASS_UID.encode(),
    }
    meta = struct.pack("<HH2s2xL2B", 2, 1, b"OB", 2, 0, 1) + b"".join(
        struct.pack("<HH2sH", 2, element, b"UI", len(_pad_uid(value))) + _pad_uid(value)
        for element, value in uids.items()
    )
    return bytes(128) + b"DICM" + struct.pack("<HH2sHL", 2, 0, b"UL", 4, len(meta)) + meta


def _pad_uid(value: bytes) -> bytes:
    return value + b"\0" * (len(value) % 2)
