"""Sets of byte ranges in files."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator


class ByteRanges:
    """A set of byte ranges in each of several files. Ranges that touch or overlap are joined."""

    def __init__(self) -> None:
        self._edges: dict[str, array[int]] = {}
        """For each file, the start and the end of each range, in order."""

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __iter__(self) -> Iterator[tuple[str, int, int]]:
        for file, edges in self._edges.items():
            for start, stop in zip(edges[::2], edges[1::2], strict=True):
                yield file, start, stop

    def __contains__(self, file: str) -> bool:
        return file in self._edges

    def add(self, file: str, start: int, stop: int) -> None:
        """Add the bytes from `start` up to `stop`."""
        edges = self._edges.setdefault(file, array("Q"))
        low, high = bisect_left(edges, start), bisect_right(edges, stop)
        # An odd index lies inside a range, which then keeps its own edge on that side.
        new_edges = array("Q")
        if low % 2 == 0:
            new_edges.append(start)
        if high % 2 == 0:
            new_edges.append(stop)
        edges[low:high] = new_edges

    def overlapping(self, file: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Yield, whole and in order, the ranges that share a byte with the one from `start` to `stop`."""
        edges = self._edges.get(file)
        if edges is None:
            return
        for index in range(bisect_right(edges, start) // 2 * 2, len(edges), 2):
            if edges[index] >= stop:
                return
            yield edges[index], edges[index + 1]

    def overlaps(self, file: str, start: int, stop: int) -> bool:
        """Return whether any range shares a byte with the one from `start` to `stop`."""
        return file in self._edges and any(self.overlapping(file, start, stop))
