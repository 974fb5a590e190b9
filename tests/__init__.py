"""A regular package, because a dependency installs a stray `tests` that would hide this one."""
