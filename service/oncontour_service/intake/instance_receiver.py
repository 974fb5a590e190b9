"""Receiving a transfer's objects, with the statuses of C-STORE (PS3.4 B.2.3) and STOW-RS."""

import io
from contextlib import suppress
from dataclasses import dataclass

from pydicom.uid import RTStructureSetStorage

from oncontour_core.errors import InputTooLargeError, InsufficientStorageError, UnusableInput
from oncontour_core.jobs.data_directory import erase_path
from oncontour_core.jobs.store import generate_id
from oncontour_core.logs import get_logger
from oncontour_service import metrics
from oncontour_service.intake import structure_sets
from oncontour_service.intake.instances import Instance, identify_instance
from oncontour_service.intake.series_assembler import SeriesAssembler, Transfer
from oncontour_service.intake.spool import Spool

_log = get_logger(__name__)

SUCCESS = 0x0000
OUT_OF_RESOURCES = 0xA700
CANNOT_UNDERSTAND = 0xC000

_HEAD_BYTES = 2**16


@dataclass(frozen=True)
class StoreResult:
    """The DICOM status and error comment for one object, and the object if it was identified."""

    status: int
    instance: Instance | None
    comment: str = ""


class InstanceReceiver:
    """Receives one object at a time: call `write` for each chunk, then `finish_instance`."""

    def __init__(
        self,
        assembler: SeriesAssembler,
        transfer: Transfer,
        *,
        study_instance_uid: str | None = None,
    ) -> None:
        """`study_instance_uid`, if given, is the only Study Instance UID that is accepted."""
        self._assembler = assembler
        self._transfer = transfer
        self._study_instance_uid = study_instance_uid
        self._directory = assembler.store.uploads_directory / generate_id()
        self._spool: Spool | None = None
        self._error: Exception | None = None
        self._head = b""
        """The object's first bytes, which identify the missing slice if it cannot be stored."""

    def write(self, chunk: bytes | memoryview) -> None:
        """Append `chunk` to the current object. An error is kept for `finish_instance`."""
        self._head += chunk[: _HEAD_BYTES - len(self._head)]
        try:
            if self._error is None:
                self._open_spool().write(chunk)
        except (InsufficientStorageError, InputTooLargeError, OSError) as error:
            self._error = error

    def finish_instance(self) -> StoreResult:
        """Store or reject the current object, and return its status."""
        try:
            if self._error:
                raise self._error
            result = StoreResult(SUCCESS, self._accept_instance(self._open_spool()))
        except (InsufficientStorageError, InputTooLargeError) as error:
            result = self._reject_instance(OUT_OF_RESOURCES, str(error))
        except UnusableInput as error:
            result = self._reject_instance(CANNOT_UNDERSTAND, str(error))
        except Exception:
            _log.exception("storing_failed")
            result = self._reject_instance(
                OUT_OF_RESOURCES, "The object could not be stored. Send it again."
            )
        if self._spool:
            self._spool.discard()
        self._spool, self._error, self._head = None, None, b""
        return result

    def close(self, *, transfer_ok: bool) -> None:
        """Reject any unfinished object, and end the transfer. Later calls do nothing."""
        try:
            if self._head:
                self._error = UnusableInput("The object is cut short.", code="damaged_file")
                self.finish_instance()
            self._assembler.end_transfer(self._transfer, transfer_ok=transfer_ok)
        finally:
            erase_path(self._directory)

    def _open_spool(self) -> Spool:
        if self._spool is None:
            self._directory.mkdir(exist_ok=True)
            limit_bytes = self._assembler.settings.limits.file_bytes
            self._spool = Spool(
                self._assembler.store, self._directory / generate_id(), limit_bytes=limit_bytes
            )
        return self._spool

    def _accept_instance(self, spool: Spool) -> Instance:
        spool.flush()
        instance = identify_instance(lambda: spool.path.open("rb"), self._transfer.route)
        if self._study_instance_uid and instance.study_instance_uid != self._study_instance_uid:
            raise UnusableInput(
                "The object is of another study than the request names.", code="study_mismatch"
            )
        is_used = (
            instance.sop_class_uid == RTStructureSetStorage
            and structure_sets.process_structure_set(self._assembler, self._transfer, spool.path)
        )
        if not is_used:
            self._assembler.store_instance(self._transfer, instance, spool)
        outcome = "set_aside" if instance.exclusion_reason and not is_used else "stored"
        metrics.OBJECT_COUNTER.labels(self._transfer.source, outcome).inc()
        return instance

    def _reject_instance(self, status: int, comment: str) -> StoreResult:
        instance, transfer = None, self._transfer
        with suppress(UnusableInput):
            instance = identify_instance(lambda: io.BytesIO(self._head), transfer.route)
        self._assembler.record_rejection(transfer, instance)
        metrics.OBJECT_COUNTER.labels(transfer.source, "turned_away").inc()
        _log.warning("object_turned_away", sender=transfer.sender, status=f"{status:04X}")
        return StoreResult(status, instance, comment)
