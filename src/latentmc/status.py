"""The status of a fit, as stored in each result row. docs/fitting.md defines the values."""

from enum import StrEnum


class Status(StrEnum):
    OK = "ok"
    BOUNDARY = "boundary"
    UNRELIABLE = "unreliable"
    UNCONVERGED = "unconverged"
    FAILED = "failed"

    @property
    def is_reliable(self) -> bool:
        return self in (Status.OK, Status.BOUNDARY)
