"""Errors for invalid input. Every job imports this module, so it must import quickly."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Invalid settings or data. The message names the config key or the column."""


@contextmanager
def prefix_input_errors(prefix: str, separator: str = ": ") -> Iterator[None]:
    """Prepend `prefix`, such as a key path or a file name, to any `InputError` in the context."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}{separator}{error}") from None


def suggest_allowed_names(
    unknown_name: object, allowed: Iterable[str], suggestions: list[str] | None = None
) -> str:
    """Return the end of an error message that lists the `allowed` alternatives to `unknown_name`.

    The closest match among `suggestions` (by default `allowed`), if any, is suggested first.
    """
    names = list(allowed)
    matches = difflib.get_close_matches(
        str(unknown_name).lower(), suggestions or names, n=1, cutoff=0.65
    )
    hint = f"did you mean '{matches[0]}'? " if matches else ""
    return f"{hint}allowed: {', '.join(names)}"
