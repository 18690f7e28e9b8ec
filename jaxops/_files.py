"""The folder in which jaxops keeps things between processes."""

import contextlib
import os
import uuid
import warnings
from pathlib import Path

_unwritable: set[Path] = set()


def cache_folder() -> Path:
    if chosen := os.environ.get("JAXOPS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxops")


def write_whole(path: Path, content: bytes, things: str, remakes: str) -> None:
    """Other processes see the whole file or none. The two words are for a warning."""
    home = path.parent
    draft = home / f".{uuid.uuid4().hex}"
    try:
        home.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        if home not in _unwritable:
            _unwritable.add(home)
            warnings.warn(
                f"jaxops cannot keep {things} in {home} ({error.strerror}), so each "
                f"process {remakes} again. Set JAXOPS_CACHE_DIR to a writable folder.",
                stacklevel=3,
            )
