"""Works for some seconds of CPU time in functions whose names tell their callers: `m_a_b` is called by `m_a`."""

import asyncio
import hashlib
import sys
import threading
import time
from collections.abc import Iterator

BLOCK = bytes(1 << 20)


class Shape:
    def __init__(self) -> None:
        self.m_method()

    def m_method(self) -> None:
        for _ in range(20_000):
            m_method_leaf()


def m_method_leaf() -> None:
    pass


def m_sort() -> None:
    sorted(range(8000), key=m_sort_key)


def m_sort_key(item: int) -> int:
    return item * 7 % 300


def m_loop() -> None:
    for _ in m_loop_generator():
        pass


def m_loop_generator() -> Iterator[int]:
    for item in range(20_000):
        yield item * item


async def m_task() -> None:
    await m_task_coroutine()


async def m_task_coroutine() -> None:
    sum(range(100_000))


def m_unlocked() -> None:
    """The hash is computed without the GIL."""
    hashlib.sha256(BLOCK).digest()


def m_fresh(number: int) -> None:
    """Each function is freed at once, and the next has its address. Its number is in its name, file and line."""
    for each in range(number, number + 5):
        source = "\n" * (each % 50) + f"def fresh{each}(): sum(range(20_000))\nfresh{each}()"
        names: dict[str, object] = {}
        exec(compile(source, f"file{each}", "exec"), names)  # noqa: S102
        names.clear()


def m(seconds: float) -> None:
    end, number = time.process_time() + seconds, 10_000
    while time.process_time() < end:
        Shape()
        m_sort()
        m_loop()
        asyncio.run(m_task())
        m_unlocked()
        m_fresh(number := number + 5)


thread = threading.Thread(target=m, args=[float(sys.argv[1])])
thread.start()
m(float(sys.argv[1]))
thread.join()
