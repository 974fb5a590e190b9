"""A backup is a data directory on SQLite with a manifest, whichever database it was taken from."""

from oncontour_core.jobs.backups.creation import create_backup
from oncontour_core.jobs.backups.restoration import restore_backup

__all__ = ["create_backup", "restore_backup"]
