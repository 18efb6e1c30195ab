"""The signals that ask training to save and stop."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from milepost.store import RunFolder

PATIENCE_SECONDS = 60
"""How long Ctrl-C waits for the step to end."""
_ECHO_SECONDS = 0.3
"""A signal may arrive twice: from the terminal, and from a parent that passes it on."""


class StopSignals:
    """Turns signals into a request to save and stop.

    USR1, which Slurm sends before the time limit, waits for the step. Ctrl-C and TERM wait only a little.
    """

    def __init__(self, run: RunFolder) -> None:
        self.run, self.asked = run, False
        self.signal: int | None = None
        self.since = 0.0
        self.timer: threading.Timer | None = None
        self.on_main_thread = threading.current_thread() is threading.main_thread()
        if self.on_main_thread:
            signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "asked", True))

    def __call__(self) -> bool:
        """Say whether to save now and stop. That save is not hurried."""
        if self.timer:
            self.timer.cancel()
        return self.asked

    @contextmanager
    def saving_on_interrupt(self) -> Iterator[None]:
        """Enter this after Ray has started, as it sets a handler of its own."""
        numbers = [signal.SIGINT, signal.SIGTERM] if self.on_main_thread else []
        before = {n: signal.signal(n, self._handle) for n in numbers if signal.getsignal(n) != signal.SIG_IGN}
        try:
            yield
        except Exception:
            if self.signal is None:  # Otherwise the signal has also ended a rank or an engine.
                raise
        finally:
            self()
            for number, handler in before.items():
                signal.signal(number, handler)
        if self.signal:
            raise _ending(self.signal)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if self.signal and time.monotonic() - self.since < _ECHO_SECONDS:
            return
        step = self.run.read_progress().get("step", 0)
        again, self.signal, self.since = self.signal, number, time.monotonic()
        if again or step <= max(self.run.saved_steps(), default=0):
            raise _ending(number)
        self.asked = True
        self.timer = threading.Timer(PATIENCE_SECONDS, os.kill, (os.getpid(), number))
        self.timer.daemon = True
        self.timer.start()
        message = (
            f"Saving after step {step}, if that ends within {PATIENCE_SECONDS} s. Once more stops at once.\n"
        )
        os.write(2, message.encode())  # The interrupted code may be in the middle of a write to the console.


def _ending(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
