"""Hangs in five threads, after it has written each one's frames, as Python sees them, to the file `truth`."""

import hashlib
import os
import sys
import threading
import time
from collections.abc import Generator, Iterator
from types import FrameType

held = threading.Lock()
held.acquire()
arrived = threading.Semaphore(0)


def arrive(result: int) -> int:
    arrived.release()
    return result


def hang() -> int:
    return held.acquire(timeout=arrive(-1))


class Größe:
    def __init__(self) -> None:
        sorted([1], key=lambda _: 待つ(300))


def 待つ(depth: int) -> int:
    if depth == 0:
        return hang()
    return 待つ(depth - 1)


def numbers() -> Iterator[int]:
    yield 1
    yield hang()


def delegate(depth: int) -> Generator[int, None, None]:
    try:
        yield from delegate(depth - 1) if depth else [1]
    except KeyError:
        hang()


def throw() -> None:
    """The outer generators are on Python's stack, and are not running."""
    generator = delegate(2)
    next(generator)
    generator.throw(KeyError())


def spin() -> None:
    """It runs without the GIL, so it has to be stopped."""
    hashlib.pbkdf2_hmac("sha1", b"", b"", arrive(2**31 - 1))


def describe(frame: FrameType | None) -> Iterator[str]:
    while frame:
        code = frame.f_code
        yield f"py::{getattr(code, 'co_qualname', code.co_name)} ({code.co_filename}:{frame.f_lineno})\n"
        frame = frame.f_back


def tell(threads: list[threading.Thread]) -> int:
    """Gives the descriptor to wait on."""
    # Until no thread is still on its way out of `arrive`.
    while any(sys._current_frames()[it.ident or 0].f_code.co_name not in ("hang", "spin") for it in threads):
        time.sleep(0.01)
    frames = sys._current_frames()
    with open("truth", "w", encoding="utf-8") as truth:
        for thread in threads:
            truth.writelines([*describe(frames[thread.ident or 0]), "\n"])
        truth.writelines([*describe(sys._getframe(1)), "\n"])
    print("ready", flush=True)
    return 0


def main() -> None:
    threads = [threading.Thread(target=it, daemon=True) for it in (Größe, lambda: list(numbers()), throw, spin)]
    for thread in threads:
        thread.start()
        arrived.acquire()
    os.read(tell(threads), 1)


main()
