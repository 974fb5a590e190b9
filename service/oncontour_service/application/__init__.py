"""The service's operations, independent of HTTP.

Each takes the `Service` and the calling `Principal`, checks the principal's role, and raises an
`OncontourError` with a reason code if it refuses. Functions that are not coroutines block.
"""
