"""Which tokens and heads each rank holds, and which it works on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Spans = tuple[range, ...]  # of tokens, rising

_ALIGNMENT = 128


def common(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def spans_of(ranks: range, size: int, length: int) -> Spans:
    """The tokens are cut into 2 x size chunks. Rank r has chunk r and its mirror image, which levels causal work."""
    step = _ALIGNMENT if length >= 64 * _ALIGNMENT * size else 1

    def cut(chunk: int) -> int:
        return length if chunk == 2 * size else length * chunk // (2 * size) // step * step

    if ranks.stop == size:
        return (range(cut(ranks.start), cut(2 * size - ranks.start)),)
    return range(cut(ranks.start), cut(ranks.stop)), range(cut(2 * size - ranks.stop), cut(2 * size - ranks.start))


class Region(NamedTuple):
    """What a tensor [batch, tokens, heads, dim] holds: these spans end to end, of these heads."""

    spans: Spans
    heads: range

    @property
    def sizes(self) -> tuple[int, int]:
        return sum(map(len, self.spans)), len(self.heads)

    def rows_of(self, tokens: range) -> slice:
        """They lie in one span."""
        first = sum(len(common(span, range(tokens.start))) for span in self.spans)
        return slice(first, first + len(tokens))

    def index_of(self, tokens: range, heads: range) -> tuple[slice, ...]:
        return slice(None), self.rows_of(tokens), slice(heads.start - self.heads.start, heads.stop - self.heads.start)

    def shared_with(self, other: "Region") -> Iterator[tuple[range, range]]:
        heads = common(self.heads, other.heads)
        runs = (common(span, theirs) for span in self.spans for theirs in other.spans)
        return ((tokens, heads) for tokens in runs if tokens and heads)


@dataclass(frozen=True)
class Division:
    """A team is `team_size` neighbouring ranks. They pool their tokens' queries, and each takes some of the heads.

    A rank works through its heads in rounds, and in each round through the keys in steps. A step brings one team's
    keys, or all of them if it `gathers`.
    """

    size: int
    length: int
    heads: int
    kv_heads: int
    team_size: int
    gathers: bool

    @property
    def rounds(self) -> int:
        """With two, one's data can travel while the other runs."""
        return 2 if (self.gathers or self.team_size > 1) and self.kv_heads % (2 * self.team_size) == 0 else 1

    @property
    def steps(self) -> int:
        return 1 if self.gathers else self.size // self.team_size

    def team(self, rank: int, later: int = 0) -> range:
        first = (rank // self.team_size + later) * self.team_size % self.size
        return range(first, first + self.team_size)

    def key_ranks(self, rank: int, later: int) -> range:
        return range(self.size) if self.gathers else self.team(rank, later)

    def spans(self, ranks: range) -> Spans:
        return spans_of(ranks, self.size, self.length)

    def owned(self, rank: int, of_keys: bool) -> Region:
        return Region(self.spans(range(rank, rank + 1)), range(self.kv_heads if of_keys else self.heads))

    def queries(self, rank: int, round_: int) -> Region:
        count = self.heads // self.team_size // self.rounds
        first = (rank % self.team_size * self.rounds + round_) * count
        return Region(self.spans(self.team(rank)), range(first, first + count))

    def key_heads(self, heads: range) -> range:
        group = self.heads // self.kv_heads
        return range(heads.start // group, (heads.stop - 1) // group + 1)


def team_sizes(size: int, heads: int, kv_heads: int) -> Sequence[int]:
    """A member takes whole KV heads, or an equal share of one's query heads."""
    divisors = (team for team in range(1, size + 1) if size % team == 0 and heads % team == 0)
    return [team for team in divisors if kv_heads % team == 0 or team % kv_heads == 0]
