"""Cuts the scores of some rows on some keys into calls, and leaves out what no mask lets them see."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flasht._options import Options
from flasht.distributed._layout import Spans, common

_UNBOUNDED = 2**40
_DROPOUT_SQUARE = 16  # a piece that starts between two draws costs more


class Piece(NamedTuple):
    """A part of one document, or several whole ones. Without documents, the whole length is one."""

    rows: range
    keys: range
    documents: range


def _in_reach(tokens: range, before: int, after: int, chunk: int, start: int) -> range:
    reach = range(tokens.start - before, tokens.stop + after)
    if not chunk:
        return reach
    return common(
        reach, range(tokens.start - (tokens.start - start) % chunk, tokens.stop + (start - tokens.stop) % chunk)
    )


def _narrowed(rows: range, keys: range, start: int, options: Options) -> tuple[range, range] | None:
    left = options.window_left if options.window_left >= 0 else _UNBOUNDED
    right = 0 if options.causal else options.window_right if options.window_right >= 0 else _UNBOUNDED
    seen = common(keys, _in_reach(rows, left, right, options.chunk, start))
    seeing = common(rows, _in_reach(seen, right, left, options.chunk, start))
    if not (rows and seen and seeing):
        return None

    def aligned(part: range, whole: range) -> range:
        return common(whole, range(part.start - (part.start - start) % _DROPOUT_SQUARE, part.stop))

    return aligned(seeing, rows), aligned(seen, keys)


def _pieces_of(rows: range, keys: range, cuts: Sequence[int], options: Options) -> Iterator[Piece]:
    both = common(rows, keys)
    first, end = max(bisect_right(cuts, both.start) - 1, 0), min(bisect_left(cuts, both.stop), len(cuts) - 1)
    if first >= end:
        return
    whole = range(first + (cuts[first] < both.start), end - (cuts[end] > both.stop))
    if len(whole) > 1 and (tokens := range(cuts[whole.start], cuts[whole.stop])):
        yield Piece(tokens, tokens, whole)
    for number in (*range(first, whole.start), *range(whole.stop, end)) if len(whole) > 1 else range(first, end):
        tokens = range(cuts[number], cuts[number + 1])
        if found := _narrowed(common(rows, tokens), common(keys, tokens), tokens.start, options):
            yield Piece(*found, range(number, number + 1))


def pieces(rows: Spans, keys: Spans, cuts: Sequence[int], options: Options) -> list[Piece]:
    """`cuts` are the documents' offsets."""
    return [
        piece for some_rows in rows for some_keys in keys for piece in _pieces_of(some_rows, some_keys, cuts, options)
    ]


def keys_in(found: Sequence[Piece]) -> Spans:
    joined: list[range] = []
    for keys in sorted((piece.keys for piece in found), key=lambda keys: keys.start):
        if joined and keys.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(joined[-1].stop, keys.stop))
        else:
            joined.append(keys)
    return tuple(joined)
