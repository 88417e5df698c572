"""An ordered map over threads, for work that releases the GIL."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor


def parallel_map[T, R](
    function: Callable[[T], R], items: Iterable[T], threads: int, ahead: int = 64
) -> Generator[R]:
    """Apply `function` to `items` on a thread pool, and yield the results in order.

    Unlike `with ThreadPoolExecutor()`, this does not wait for running calls when the consumer
    stops, so Ctrl-C takes effect at once.

    Args:
        function: Called once for each item.
        items: The inputs, which are consumed lazily.
        threads: The number of worker threads.
        ahead: The maximum number of buffered results, in addition to one for each thread.

    Yields:
        `function(item)` for each item.
    """
    executor = ThreadPoolExecutor(threads)
    try:
        yield from executor.map(function, items, buffersize=threads + ahead)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
