"""Writes files whole, and keeps some between processes."""

import contextlib
import os
import secrets
import warnings
from collections.abc import Iterable
from pathlib import Path

_unwritable: set[Path] = set()


def cache_folder() -> Path:
    if chosen := os.environ.get("JAXOPS_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxops")


def draft_of(path: Path) -> Path:
    return path.with_name(f".jaxops-{secrets.token_hex(8)}.tmp")


def write_whole(path: Path, parts: Iterable[bytes]) -> None:
    """Others see the old file until the new one is whole."""
    draft = draft_of(path)
    try:
        with draft.open("xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def keep(path: Path, content: bytes, *, things: str, remakes: str) -> None:
    """Writes into the cache folder, or else warns once, in these words."""
    home = path.parent
    try:
        home.mkdir(parents=True, exist_ok=True)
        write_whole(path, [content])
    except OSError as error:
        if home not in _unwritable:
            _unwritable.add(home)
            warnings.warn(
                f"jaxops cannot keep {things} in {home} ({error.strerror}), so each "
                f"process {remakes} again. Set JAXOPS_CACHE_DIR to a writable folder.",
                stacklevel=3,
            )
