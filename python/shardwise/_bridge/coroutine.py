"""A function that can pause anywhere, even within autograd's engine, because it has a thread of its own."""

import queue
import threading
from collections.abc import Callable
from typing import ClassVar


class Abandoned(BaseException):
    """Unwinds a coroutine that will never be resumed."""


class Coroutine:
    """It runs only while resume() waits for it, so no two ever run at once."""

    # Threads are reused, since each has an OpenMP team and a heap that take time to build.
    idle: ClassVar[list[queue.SimpleQueue["Coroutine"]]] = []

    def __init__(self, body: Callable[[], None]) -> None:
        self.body: Callable[[], None] | None = body
        self.has_started = False
        self.is_abandoned = False
        self.error: BaseException | None = None
        self.may_run = threading.Semaphore(0)
        self.has_stopped = threading.Semaphore(0)

    @property
    def is_done(self) -> bool:
        return self.body is None

    def resume(self) -> None:
        """Returns when the body has paused or ended, and raises what it has raised."""
        if self.has_started:
            self.may_run.release()
        else:
            self.has_started = True
            (self.idle.pop() if self.idle else self.start_thread()).put(self)
        self.has_stopped.acquire()
        error, self.error = self.error, None
        if error is not None and not self.is_abandoned:
            raise error

    def pause(self) -> None:
        """Only the body calls it."""
        if not self.is_abandoned:
            self.has_stopped.release()
            self.may_run.acquire()
        if self.is_abandoned:
            raise Abandoned

    def abandon(self) -> None:
        self.is_abandoned = True
        if self.has_started and not self.is_done:
            self.resume()

    @classmethod
    def start_thread(cls) -> queue.SimpleQueue["Coroutine"]:
        inbox: queue.SimpleQueue[Coroutine] = queue.SimpleQueue()

        def serve() -> None:
            while True:
                inbox.get().run_to_end(inbox)

        threading.Thread(target=serve, name="shardwise micro-batch", daemon=True).start()
        return inbox

    def run_to_end(self, inbox: queue.SimpleQueue["Coroutine"]) -> None:
        try:
            if self.body:
                self.body()
        except BaseException as error:
            self.error = error
        self.body = None
        self.idle.append(inbox)
        self.has_stopped.release()
