"""Errors that are meant for users: one clear line, with no traceback needed."""

import difflib
import sys
from collections.abc import Iterable
from functools import cache


class ReliaMatchError(Exception):
    """Something the user can put right. The message says what."""

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class DataUnavailable(ReliaMatchError):
    """A benchmark is not on disk and could not be downloaded."""


class DamagedFile(ReliaMatchError):
    """A stored file is empty, cut short or otherwise unreadable. One of a later format is not damaged."""


class Diverged(ReliaMatchError):
    """The training loss is no longer a finite number."""


class WriteFailed(ReliaMatchError):
    """A file could not be saved, for lack of space or of permission."""


class TimeLimit(ReliaMatchError):
    """The run saved a checkpoint and paused. The same call resumes it."""


@cache
def notify(message: str) -> None:
    """Say one line, once in a process, about something that the user should know and that stops nothing."""
    print(message, file=sys.stderr, flush=True)


def check_name(kind: str, name: str, known: Iterable[str]) -> str:
    """Return `name` if it is known. Otherwise stop, and offer the nearest known name."""
    names = list(known)
    if name in names:
        return name
    lowered = {option.lower(): option for option in names}
    nearest = difflib.get_close_matches(str(name).lower(), lowered, n=1, cutoff=0)
    advice = f" Did you mean {lowered[nearest[0]]!r}?" if nearest else ""
    listing = f" Known: {', '.join(names)}." if 0 < len(names) <= 24 else ""
    raise ReliaMatchError(f"Unknown {kind} {name!r}.{advice}{listing}")
