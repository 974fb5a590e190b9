"""A series that is still arriving, and the transfers that bring it."""

import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Self

from oncontour_core.errors import InputTooLargeError
from oncontour_core.jobs import incoming_series
from oncontour_core.jobs.data_directory import create_directory
from oncontour_core.jobs.incoming_series import IncomingSeries
from oncontour_core.jobs.principals import Principal
from oncontour_core.jobs.records import Source
from oncontour_core.jobs.store import Store
from oncontour_service.intake.exports import StoredImage, is_replaced, read_image
from oncontour_service.intake.instances import (
    MISSING_MARKER_SUFFIX,
    Instance,
    get_uid_hash,
    list_image_paths,
    list_missing_uid_hashes,
)
from oncontour_service.intake.series_keys import SeriesOwner
from oncontour_service.settings import Route


@dataclass(eq=False)
class Transfer:
    """One association or one STOW-RS request."""

    route: Route
    source: Source
    principal: Principal
    started_at: float = field(default_factory=time.monotonic)
    has_errors: bool = False
    """An object was rejected, so a series of this transfer may lack it."""
    has_ended: bool = False
    file_names: dict["PendingSeries", set[str]] = field(default_factory=dict)
    """Of the images that it has stored, by series."""
    ignored_series: set[tuple[str, str]] = field(default_factory=set)

    @property
    def sender(self) -> str:
        """The principal's `actor`."""
        return self.principal.actor


@dataclass(eq=False)
class PendingSeries:
    """One patient's series on one route. Only reading headers needs no `SeriesAssembler.lock`."""

    store: Store
    incoming: IncomingSeries
    owner: SeriesOwner
    sizes: dict[str, int] = field(default_factory=dict)
    """Of its files, by name."""
    total_bytes: int = 0
    transfers: set[Transfer] = field(default_factory=set)
    idle_since: float = field(default_factory=time.monotonic)
    interrupted_at: float | None = None
    missing_uid_hashes: set[str] = field(default_factory=set)
    """Of the rejected slices. The series is interrupted until each has been sent again."""
    is_incomplete: bool = False
    """The images so far suggest that more will follow."""
    is_split: bool = False
    """Other slices of the same scan name another patient or study."""
    _headers: dict[str, StoredImage] = field(default_factory=dict)

    @classmethod
    def from_incoming(cls, store: Store, incoming: IncomingSeries) -> Self:
        """Restore the state of a recorded `incoming` from its directory."""
        series = cls(store, incoming, SeriesOwner())
        for partial_path in create_directory(series.directory).glob(
            ".*.partial"
        ):  # left by a crash
            partial_path.unlink()
        series.sizes = {
            path.name: path.stat().st_size for path in list_image_paths(series.directory)
        }
        series.total_bytes = sum(series.sizes.values())
        series.interrupted_at = None if incoming.transfer_ok else time.monotonic()
        series.missing_uid_hashes = list_missing_uid_hashes(series.directory)
        if owners := [image.owner for image in series.read_images()]:
            series.update_owner(reduce(SeriesOwner.merge, owners))
        return series

    @property
    def directory(self) -> Path:
        """Where its images are stored."""
        return self.store.get_scan_directory(self.incoming.id)

    def accepts_instance(self, instance: Instance) -> bool:
        """Return whether `instance`, whose series key differs, only omits or adds a value.

        A second version of an image, such as an anonymised copy, is another series.
        """
        if not self.sizes or not self.owner.is_compatible(instance.owner):
            return False
        name = instance.file_name
        return name in self.sizes or get_uid_hash(name) not in map(get_uid_hash, self.sizes)

    def update_owner(self, owner: SeriesOwner) -> None:
        """Complete the patient and the study from `owner`, and record any change of key."""
        if owner != self.owner:
            self.owner = self.owner.merge(owner)
            series_key = self.owner.compute_key(self.incoming.series_instance_uid)
            if series_key != self.incoming.series_key:
                self._save_incoming(replace(self.incoming, series_key=series_key))

    def save_state(self) -> None:
        """Save `transfer_ok`. It is False during a transfer, which a crash would interrupt."""
        transfer_ok = not self.transfers and self.interrupted_at is None
        if transfer_ok != self.incoming.transfer_ok:
            self._save_incoming(replace(self.incoming, transfer_ok=transfer_ok))

    def count_file(self, name: str, size: int, *, max_files: int, max_bytes: int) -> None:
        """Count a file of `size` bytes. Raise `InputTooLargeError` if it would exceed a limit."""
        if name not in self.sizes:
            if len(self.sizes) >= max_files or self.total_bytes + size > max_bytes:
                raise InputTooLargeError(
                    "The series has more files or bytes than the limit.", code="series_too_large"
                )
            self.sizes[name] = size
            self.total_bytes += size
        self.is_incomplete = False

    def mark_missing(self, uid_hash: str) -> None:
        """Record that the slice with `uid_hash` was rejected."""
        self.missing_uid_hashes.add(uid_hash)
        with suppress(OSError):  # the disk may be why it was rejected
            (create_directory(self.directory) / (uid_hash + MISSING_MARKER_SUFFIX)).touch()

    def unmark_missing(self, uid_hash: str) -> None:
        """Record that the slice with `uid_hash` is no longer missing."""
        if uid_hash in self.missing_uid_hashes:
            (self.directory / (uid_hash + MISSING_MARKER_SUFFIX)).unlink(missing_ok=True)
            self.missing_uid_hashes.discard(uid_hash)

    def read_images(self) -> list[StoredImage]:
        """Return the headers of the images on disk. Each is read only once."""
        images = []
        for path in list_image_paths(self.directory):
            if path.name in self.sizes:
                if path.name not in self._headers:
                    self._headers[path.name] = read_image(path)
                images.append(self._headers[path.name])
        return images

    def remove_replaced_images(self, names: set[str]) -> None:
        """Remove all other images if those with these file `names` are a whole new export."""
        if not 0 < len(self.sizes) - len(names) <= len(names):
            return
        images = self.read_images()
        received = [image for image in images if image.path.name in names]
        earlier = [image for image in images if image.path.name not in names]
        if not earlier or not is_replaced(earlier, received):
            return
        for image in earlier:
            image.path.unlink()
            self.total_bytes -= self.sizes.pop(image.path.name)
        if set(map(get_uid_hash, names)).isdisjoint(image.uid_hash for image in earlier):
            # The UIDs of the replaced export will never arrive.
            for uid_hash in list(self.missing_uid_hashes):
                self.unmark_missing(uid_hash)

    def _save_incoming(self, incoming: IncomingSeries) -> None:
        incoming_series.save_incoming_series(self.store, incoming)
        self.incoming = incoming
