"""Matching of paths by their trailing components."""

from collections import defaultdict
from collections.abc import Sequence


class PathSuffixIndex[T]:
    """An index of values by path, for matching paths that start from different directories.

    A path is a sequence of components, such as `("train", "1.png")`. Components are compared
    exactly, so callers normalize case and separators first. Results are in insertion order.

    >>> index = PathSuffixIndex[int]()
    >>> index.add_path(["train", "1.png"], 7)
    >>> index.find_by_suffix(["1.png"])
    [7]
    >>> index.find_longest_suffix(["home", "train", "1.png"])
    [7]
    """

    def __init__(self) -> None:
        self._values_by_path: dict[tuple[str, ...], list[T]] = defaultdict(list)
        self._values_by_suffix: dict[tuple[str, ...], list[T]] = defaultdict(list)

    def add_path(self, path_parts: Sequence[str], value: T) -> None:
        """Add `value` to the index under a path.

        Args:
            path_parts: The components of the path. Several values may have the same path.
            value: The value that queries return for this path.
        """
        path = tuple(path_parts)
        self._values_by_path[path].append(value)
        for start in range(len(path)):
            self._values_by_suffix[path[start:]].append(value)

    def find_exact(self, path_parts: Sequence[str]) -> Sequence[T]:
        """Find the indexed paths that equal `path_parts`.

        Args:
            path_parts: The components of the query path.

        Returns:
            The values of the matching paths, or an empty sequence.
        """
        return self._values_by_path.get(tuple(path_parts), ())

    def find_by_suffix(self, path_parts: Sequence[str]) -> Sequence[T]:
        """Find the indexed paths that end with, or equal, `path_parts`.

        Args:
            path_parts: The components of a query path that may lack leading directories.

        Returns:
            The values of the matching paths, or an empty sequence.
        """
        return self._values_by_suffix.get(tuple(path_parts), ())

    def find_longest_suffix(
        self, path_parts: Sequence[str], min_part_count: int = 1
    ) -> Sequence[T]:
        """Find the longest indexed path that `path_parts` ends with, or equals.

        Args:
            path_parts: The components of a query path that may have extra leading directories.
            min_part_count: The minimum number of components of a matching path.

        Returns:
            The values of the matching path, or an empty sequence.
        """
        for start in range(len(path_parts) - min_part_count + 1):
            if values := self.find_exact(path_parts[start:]):
                return values
        return ()
