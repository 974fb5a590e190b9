"""The expected errors, in classes by the response that they need from the caller.

Messages give the cause and the remedy, and never a patient's name or ID.
"""


class OncontourError(Exception):
    """A problem that its message explains in full, so that no traceback is needed.

    `code` names the cause in snake case, for programs and tests. Each subclass has a default.
    """

    code = "error"

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        self.code = code or self.code


class UnusableInput(OncontourError):
    """The input is invalid. Sending the same input again will not help."""

    code = "invalid_input"


class InputTooLargeError(UnusableInput):
    """The input exceeds a stated limit."""

    code = "input_too_large"


class ModalityMismatchError(UnusableInput):
    """The scan is valid, but its modality is not the model's."""

    code = "modality_mismatch"

    def __init__(self, modality: str, expected_modality: str) -> None:
        super().__init__(modality, expected_modality)
        self.modality, self.expected_modality = modality, expected_modality

    def __str__(self) -> str:
        return (
            f"The scan is {self.modality}, and the model reads {self.expected_modality}. Send such "
            f"a scan, or choose a model for {self.modality}. docs/training.md says how to get one."
        )


class ConfigurationError(OncontourError):
    """The configuration is invalid. The operator must correct it."""

    code = "invalid_configuration"


class InsufficientStorageError(OncontourError):
    """Free disk space is low. The same input may be sent again later."""

    code = "insufficient_storage"


class IncompleteErasureError(OncontourError):
    """A deleted job has files that cannot be erased. The operator must allow their removal."""

    code = "incomplete_erasure"


class UnusableModel(OncontourError):
    """A bundle is damaged or does not match its manifest. The operator must repair it."""

    code = "invalid_model"
