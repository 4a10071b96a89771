"""One rank's work in both passes. Each step's keys are asked for a step ahead, so they travel while kernels run."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from flasht import _launch, _problem, _replay
from flasht._launch import Tensors
from flasht._options import Options
from flasht._shares import accumulate
from flasht.distributed._layout import Division, Region
from flasht.distributed._pieces import Piece, keys_in, pieces
from flasht.distributed._transfer import Link, Transfer

_GRADIENTS = ("d_q", "d_k", "d_v")


class Step(NamedTuple):
    pieces: list[Piece]
    keys: Region  # those that the pieces read
    owners: dict[int, Region]  # the ranks that have them
    readers: dict[int, Region]  # the ranks that may read this one's keys meanwhile, with what they read


class Rows(NamedTuple):
    """A round's queries and results, which the backward pass needs. The LSE is [batch, heads, rows]."""

    q: Tensor
    out: Tensor
    lse: Tensor
    out_residual: Tensor


def _new(like: Tensor, region: Region, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty((like.shape[0], *region.sizes, *like.shape[3:]), dtype=dtype)


def _batched(call: Tensors, results: Sequence[Tensor]) -> Sequence[Tensor]:
    """A call on several documents is ragged, and its results lack the batch."""
    return results if call["q"].dim() == 4 else [x[None] for x in results]


class Passes:
    """Takes this rank's q, k and v as [batch, tokens, heads, dim]. `others` are the call's other tensors, whole."""

    def __init__(self, link: Link, division: Division, cuts: Sequence[int], others: Tensors, options: Options) -> None:
        self.link, self.division, self.cuts, self.others, self.options = link, division, cuts, others, options
        self.own_rows, self.own_keys = (division.owned(link.rank, of_keys) for of_keys in (False, True))
        self.team = {rank: division.owned(rank, False) for rank in division.team(link.rank)}

    def _queries(self, round_: int) -> dict[int, Region]:
        return {rank: self.division.queries(rank, round_) for rank in self.team}

    def _is_one_call(self, step: Step, queries: Region) -> bool:
        """Its results then need no sums."""
        rows = [piece.rows.stop - piece.rows.start for piece in step.pieces]
        return self.division.steps == 1 and rows == [queries.sizes[0]] and "sinks" not in self.others

    def _pool(self, round_: int, tensors: Sequence[Tensor]) -> Transfer:
        wanted = self._queries(round_)
        mine = wanted[self.link.rank]
        return Transfer(
            self.link, (self.own_rows, tensors), wanted, (mine, [_new(x, mine) for x in tensors]), self.team
        )

    def _hand_back(self, round_: int, results: Sequence[Tensor], targets: Sequence[Tensor]) -> Transfer:
        held = self._queries(round_)
        return Transfer(self.link, (held[self.link.rank], results), self.team, (self.own_rows, targets), held)

    def _step(self, round_: int, number: int) -> Step:
        division, me = self.division, self.link.rank

        def work_of(rank: int) -> tuple[list[Piece], Region]:
            queries = division.queries(rank, round_)
            found = pieces(queries.spans, division.spans(division.key_ranks(rank, -number)), self.cuts, self.options)
            return found, Region(keys_in(found), division.key_heads(queries.heads))

        owners = {rank: division.owned(rank, True) for rank in division.key_ranks(me, -number)}
        return Step(*work_of(me), owners, {rank: work_of(rank)[1] for rank in division.key_ranks(me, number)})

    def _walk(
        self, rows: Sequence[Tensor], k: Tensor, v: Tensor
    ) -> Iterator[tuple[int, Sequence[Tensor], Step, Sequence[Tensor]]]:
        """Gives each step's number, its round's pooled `rows`, the step, and its keys and values."""

        def start(round_: int, number: int) -> tuple[int, Transfer | None, Step, Transfer]:
            pooled, step = None if number else self._pool(round_, rows), self._step(round_, number)
            targets = step.keys, [_new(k, step.keys), _new(v, step.keys)]
            return (
                number,
                pooled,
                step,
                Transfer(self.link, (self.own_keys, [k, v]), step.readers, targets, step.owners),
            )

        starts = (
            start(round_, number) for round_ in range(self.division.rounds) for number in range(self.division.steps)
        )
        coming = next(starts, None)
        while coming:
            number, pooled, step, keys = coming
            arrived = pooled.finish() if pooled else (), keys.finish()
            coming = next(starts, None)
            yield number, arrived[0], step, arrived[1]

    def _call(self, piece: Piece, heads: range, rows: Tensors, keys: Tensors) -> tuple[Tensors, Options]:
        """Takes the piece's own rows and keys."""
        tensors = rows | keys | {name: x for name, x in self.others.items() if name != "sinks"}
        numbers = piece.documents.start, heads.start, self.division.heads
        if "alibi_slopes" in tensors:
            slopes, batch = tensors["alibi_slopes"], max(len(piece.documents), rows["q"].shape[0])
            slopes = slopes.narrow(0, piece.documents.start, batch) if slopes.dim() == 2 else slopes
            tensors["alibi_slopes"] = slopes[..., heads.start : heads.stop]
        start = self.cuts[piece.documents.start]
        if len(piece.documents) == 1:
            return tensors, self.options._replace(origin=(piece.rows.start - start, piece.keys.start - start, *numbers))
        ends = [cut - start for cut in self.cuts[piece.documents.start : piece.documents.stop + 1]]
        offsets = torch.tensor(ends, dtype=torch.int32, pin_memory=rows["q"].is_cuda).to(
            rows["q"].device, non_blocking=True
        )
        longest = max(end - first for first, end in pairwise(ends))
        tensors |= {name: x[0] for name, x in (rows | keys).items()} | {
            "cu_seqlens_q": offsets,
            "cu_seqlens_k": offsets,
        }
        return tensors, self.options._replace(longest_q=longest, longest_kv=longest, origin=(-1, 0, *numbers))

    def _calls(
        self, queries: Region, rows: Tensors, step: Step, keys: Sequence[Tensor]
    ) -> Iterator[tuple[slice, slice, Tensors, Options]]:
        for piece in step.pieces:
            down, across = queries.rows_of(piece.rows), step.keys.rows_of(piece.keys)
            own = {name: x[..., down] if name.endswith("lse") else x[:, down] for name, x in rows.items()}
            yield (
                down,
                across,
                *self._call(piece, queries.heads, own, {"k": keys[0][:, across], "v": keys[1][:, across]}),
            )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, for_gradients: bool) -> tuple[Tensor, Tensor, list[Rows]]:
        out, lse = _new(v, self.own_rows), q.new_empty(q.shape[:3], dtype=torch.float32)
        count = _launch.FOR_GRADIENTS if for_gradients else _launch.WITH_LSE
        rounds: list[Rows] = []
        returning = []
        for number, pooled, step, keys in self._walk([q], k, v):
            if number == 0:
                queries, own_q = self.division.queries(self.link.rank, len(rounds)), pooled[0]
                if self._is_one_call(step, queries):
                    ((_, _, tensors, options),) = self._calls(queries, {"q": own_q}, step, keys)
                    whole = _batched(tensors, _replay.forward(tensors, options, count))
                    rounds.append(Rows(own_q, whole[0], whole[1], whole[-1]))
                    returning.append(self._hand_back(len(rounds) - 1, [whole[0], whole[1].mT], [out, lse]))
                    continue
                running, running_lse = _new(v, queries, torch.float32).zero_(), _launch.new_lse(own_q).fill_(-torch.inf)
                if "sinks" in self.others:
                    running_lse[:] = self.others["sinks"][queries.heads.start : queries.heads.stop, None]
            for down, _, tensors, options in self._calls(queries, {"q": own_q}, step, keys):
                results = _batched(tensors, _replay.forward(tensors, options, count))
                accumulate(running[:, down], running_lse[..., down], *results)
            if number == self.division.steps - 1:
                # Joining a result over no keys rounds the running one.
                rounded, no_keys = _new(v, queries), torch.full_like(running_lse, -torch.inf)
                rounds.append(Rows(own_q, rounded, no_keys, _launch.new_residual(rounded)))
                accumulate(running, running_lse, *rounds[-1][1:])
                returning.append(self._hand_back(len(rounds) - 1, [rounded, running_lse.mT], [out, lse]))
        for transfer in returning:
            transfer.finish()
        return out, lse.mT.contiguous(), rounds

    def _add_to_sinks(self, gradient: Tensor, heads: range, rows: Tensors) -> None:
        own = slice(heads.start, heads.stop)
        deltas = (rows["d_out"].float() * rows["out"]).sum(-1).mT - rows["d_lse"]
        weights = (self.others["sinks"][own, None] - rows["lse"]).exp().where(rows["lse"] > -torch.inf, 0)
        gradient[own] -= (weights * deltas).sum((0, 2))

    def backward(
        self, k: Tensor, v: Tensor, rounds: Sequence[Rows], d_out: Tensor, d_lse: Tensor, wanted: Sequence[str]
    ) -> Tensors:
        """The gradients of `others` are only what this rank's work adds to them."""
        d_q = _new(k, self.own_rows)
        sums = {
            name: torch.zeros_like(x, dtype=torch.float32)
            for name, x in (self.others | {"k": k, "v": v}).items()
            if name in ("k", "v", *wanted)
        }
        of_tables = [name in wanted for name in _problem.SCORE_TABLES]
        round_, returning, adding = -1, [], None
        for number, pooled, step, keys in self._walk([d_out, d_lse.mT], k, v):
            if number == 0:
                round_ += 1
                queries = self.division.queries(self.link.rank, round_)
                rows = rounds[round_]._asdict() | {"d_out": pooled[0], "d_lse": pooled[1].mT}
            is_one_call = self._is_one_call(step, queries)
            if number == 0 and not is_one_call:
                own_d_q = torch.zeros_like(rows["q"], dtype=torch.float32)
            of_keys = [] if is_one_call else [torch.zeros_like(x, dtype=torch.float32) for x in keys]
            for down, across, tensors, options in self._calls(queries, rows, step, keys):
                found = _launch.backward(tensors, options, False, of_tables)
                if is_one_call:
                    own_d_q, *of_keys = _batched(tensors, [found[name] for name in _GRADIENTS])
                else:
                    for total, name in zip(
                        (own_d_q[:, down], *(x[:, across] for x in of_keys)), _GRADIENTS, strict=True
                    ):
                        total.add_(found[name])
                for name in set(wanted).intersection(_problem.SCORE_TABLES):
                    sums[name] += found[f"d_{name}"]
            if adding:
                adding.finish()
            sent, totals = [x.to(k.dtype) for x in of_keys], [sums["k"], sums["v"]]
            adding = Transfer(self.link, (step.keys, sent), step.owners, (self.own_keys, totals), step.readers, True)
            if number == self.division.steps - 1:
                returning.append(self._hand_back(round_, [own_d_q.to(d_q.dtype)], [d_q]))
                if "sinks" in wanted:
                    self._add_to_sinks(sums["sinks"], queries.heads, rows)
        if adding:
            adding.finish()
        for transfer in returning:
            transfer.finish()
        return sums | {"q": d_q}
