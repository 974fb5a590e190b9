"""The caller of an operation: an HTTP client or a DICOM sender, with its roles."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, Self

from oncontour_core.jobs.records import JobRow

ANONYMOUS_NAME = "anonymous"

KeyCredential = Literal["key", "link", "session"]
Credential = Literal[KeyCredential, "ae_title", "stored", "none"]


class Role(StrEnum):
    """A set of permitted operations. No role implies another."""

    SUBMITTER = "submitter"
    """Send images."""
    VIEWER = "viewer"
    """Read every job and result."""
    CLINICIAN = "clinician"
    """Rate, rerun and approve results."""
    ADMIN = "admin"
    """Delete jobs and operate the service."""


@dataclass(frozen=True)
class Principal:
    """A caller that has been admitted."""

    name: str
    """The API key's name, the calling AE title or `ANONYMOUS_NAME`."""
    address: str
    credential: Credential
    roles: frozenset[Role] = frozenset({Role.SUBMITTER})

    @classmethod
    def from_api_key(cls, name: str, address: str, credential: KeyCredential = "key") -> Self:
        """Return the holder of the API key `name`, or of a token issued for it, with all roles."""
        return cls(name, address, credential, frozenset(Role))

    @classmethod
    def from_anonymous(cls, address: str) -> Self:
        """Return an HTTP client without a credential."""
        return cls(ANONYMOUS_NAME, address, "none")

    @classmethod
    def from_ae_title(cls, calling_ae_title: str, address: str) -> Self:
        """Return the sender of a DICOM association."""
        return cls(calling_ae_title, address, "ae_title")

    @classmethod
    def from_actor(cls, actor: str) -> Self:
        """Return the sender whose `actor` was stored when its transfer was admitted."""
        name, _, address = actor.rpartition("@")
        return cls(name, address, "stored")

    @property
    def actor(self) -> str:
        """`name@address`, as a job's `sender` and an audit entry's `actor` record it."""
        return f"{self.name}@{self.address}"

    def may_access_job(self, job: JobRow) -> bool:
        """Return whether this caller is a viewer, or is anonymous like the uploader of `job`."""
        if Role.VIEWER in self.roles:
            return True
        return (
            self.credential == "none"
            and job.source == "http"
            and self.from_actor(job.sender).name == ANONYMOUS_NAME
        )
