"""The errors that end a command with one message and no traceback."""

EXIT_DONE = 0
EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2
EXIT_RESUMABLE = 75


class HpcoptError(Exception):
    """A failure whose message names the cause and the remedy."""

    exit_status = EXIT_FAILURE
    shared = False
    """Whether every rank raises it together, so that the job can end without an abort."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause, self.remedy = cause, remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".rstrip()


class InputError(HpcoptError):
    """A bad flag, file or layout."""

    exit_status = EXIT_BAD_INPUT


class DivergenceError(HpcoptError):
    """Losses, gradients or weights that are no longer finite."""


class DamagedFileError(InputError):
    """A stored file that is cut short or fails its checksums."""
