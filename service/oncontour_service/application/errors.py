"""Why an operation is refused, when the input itself is valid."""

from oncontour_core.errors import OncontourError


class AccessDeniedError(OncontourError):
    """The principal lacks the role, or may not access the job."""

    code = "access_denied"


class NotFoundError(OncontourError):
    """The job, route, destination or slice does not exist."""

    code = "not_found"


class ConflictError(OncontourError):
    """The state of the job or route does not allow the operation."""

    code = "conflict"


class ImagesErasedError(OncontourError):
    """The operation needs the job's images, which have been erased."""

    code = "images_erased"

    def __init__(self) -> None:
        super().__init__("The job's images have been erased. Its RTSTRUCT remains.")


class UnavailableError(OncontourError):
    """The queue is full, or a component is down. The same request may succeed later."""

    code = "unavailable"
