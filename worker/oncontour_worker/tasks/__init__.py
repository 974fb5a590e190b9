"""Running jobs: leases, the supervised inference process, and the two kinds of queue."""
