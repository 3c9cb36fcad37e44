"""State that belongs to one process, and how a forked child gets rid of its parent's.

uWSGI forks in C and runs no fork hook. So every way into the guard first asks `unforked[0]`, or calls `check_fork`.
"""

import atexit
import itertools
import mmap
import os
import random
import sys
import threading
import weakref
from collections.abc import Callable, Sequence

TOKEN_LENGTH = 24
_MADV_WIPEONFORK = 18  # Linux 4.14 and newer; the mmap module has no name for it


class PerProcess:
    """Holds state that a forked child must not inherit: sockets, threads, locks and leases."""

    def __init__(self) -> None:
        check_fork()
        _holders[id(self)] = self
        self._start_afresh()

    def _start_afresh(self) -> None:
        raise NotImplementedError

    def _after_fork(self) -> None:
        self._start_afresh()


class _SamePid:
    def __getitem__(self, index: int) -> bool:
        return os.getpid() == _pid


def _fork_marker() -> tuple[memoryview, Sequence[int] | _SamePid]:
    """A page that the kernel zeroes in a child. Reading it is ten times as fast as getpid, which is the fallback."""
    if sys.platform == "linux":
        page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
        try:
            page.madvise(_MADV_WIPEONFORK)
        except OSError:
            pass
        else:
            return (view := memoryview(page)), view
    return memoryview(bytearray(1)), _SamePid()


# In order of creation, since the later ones rest on the earlier: a worker's id must come from its own tokens.
_holders: weakref.WeakValueDictionary[int, PerProcess] = weakref.WeakValueDictionary()
_pid = os.getpid()
_marker, unforked = _fork_marker()
_marker[0] = 1
_resets: dict[int, tuple[threading.RLock, list[bool]]] = {}  # by pid, since a parent's lock may have been held


def check_fork() -> None:
    global _pid
    if unforked[0]:
        return
    lock, running = _resets.setdefault(os.getpid(), (threading.RLock(), []))
    with lock:  # a worker's other threads wait here
        if unforked[0] or running:
            return
        try:
            running.append(True)  # a holder that starts afresh may come back here
            for holder in list(_holders.values()):
                holder._after_fork()
            _pid, _marker[0] = os.getpid(), 1
        finally:
            running.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=check_fork)


def may_start_threads() -> bool:
    """Not in uWSGI's master. It forks without taking the GIL: a worker would hang if a thread of ours held it then."""
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "masterpid"):
        return True
    return bool(uwsgi.worker_id()) or uwsgi.masterpid() not in (0, os.getpid())


class _Randomness(PerProcess):
    def _start_afresh(self) -> None:
        self.token_prefix, self.serial = os.urandom((TOKEN_LENGTH - 8) // 2).hex().encode(), itertools.count()
        self.random = random.Random().random


randomness = _Randomness()


def new_token() -> bytes:
    """Random for each process, and counted within it: os.urandom on every read would give up the GIL."""
    if not unforked[0]:
        check_fork()
    return b"%b%08x" % (randomness.token_prefix, next(randomness.serial) & 0xFFFFFFFF)


class _AtExit:
    """Callbacks for the end of the process. Celery's and multiprocessing's workers end without running atexit."""

    def __init__(self) -> None:
        self._callbacks: set[Callable[[], None]] = set()
        self._registered_in = 0
        self.discard = self._callbacks.discard

    def add(self, callback: Callable[[], None]) -> None:
        self._callbacks.add(callback)
        if self._registered_in != os.getpid():
            self._registered_in = os.getpid()
            atexit.register(self._run)
            if multiprocessing := sys.modules.get("multiprocessing.util"):
                multiprocessing.Finalize(None, self._run, exitpriority=0)
            if celery := sys.modules.get("celery.signals"):
                celery.worker_process_shutdown.connect(self._run, weak=False)

    def _run(self, **signal_arguments: object) -> None:
        check_fork()
        while self._callbacks:
            self._callbacks.pop()()


at_exit = _AtExit()
