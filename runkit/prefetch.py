"""Host work that runs ahead of its consumer.

Grain would import JAX, which doubles the time of the commands that need none.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch[T, R](
    function: Callable[[T], R], items: Iterable[T], *, ahead: int, threads: int = 1
) -> Generator[R]:
    """`map` in background threads, in order, holding at most `ahead` results beyond the next."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
