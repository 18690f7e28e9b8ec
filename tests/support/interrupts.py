"""Presses Ctrl-C while an estimator runs an op."""

import _thread
import contextlib
import threading

import pytest

from jaxops._core import native


@contextlib.contextmanager
def interrupted_within(op):
    """Sends Ctrl-C once the op has made progress, and checks that no work is left running."""
    token, finished = native.cancellation_token(0), threading.Event()
    token.reset()

    def press():
        while not finished.wait(0.001):
            if token.op == f"jaxops_{op}" and token.fraction > 0:
                return _thread.interrupt_main()

    threading.Thread(target=press).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        finished.set()
    for thread in threading.enumerate():
        if thread.name == "jaxops" and thread.is_alive():
            thread.join(60)
            assert not thread.is_alive()
