"""Does fixed work under 30 frames. Appends to a file how long that took, and the share of a core that its parent used."""

import json
import os
import re
import sys
import time
from pathlib import Path


def fib(n: int) -> int:
    return n if n < 2 else fib(n - 1) + fib(n - 2)


def handle() -> None:
    fib(18)
    json.loads(json.dumps([{"a": i, "b": str(i)} for i in range(1000)]))
    sorted(re.findall(r"\w+", "ab cd ef " * 1000), key=lambda word: word[::-1])


def serve(depth: int, requests: int) -> None:
    if depth > 0:
        serve(depth - 1, requests)
        return
    for _ in range(requests):
        handle()


def parent_seconds() -> float:
    threads = Path(f"/proc/{os.getppid()}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


serve(30, 100)
began, used = time.perf_counter(), parent_seconds()
serve(30, 800)
seconds = time.perf_counter() - began
with open(sys.argv[1], "a", encoding="ascii") as results:
    print(seconds, (parent_seconds() - used) / seconds, file=results)
