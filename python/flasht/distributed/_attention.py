"""The call: it checks that the ranks agree, chooses how to divide the work, and joins it to autograd."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from flasht import _dropout, _launch, _library, _ops, _problem, _torch
from flasht._launch import Tensors
from flasht._library import InvalidError, UnsupportedError
from flasht._options import Causal, Options
from flasht._shares import describe_call
from flasht.distributed._layout import Division, team_sizes
from flasht.distributed._passes import Passes, Rows
from flasht.distributed._shards import whole_length
from flasht.distributed._transfer import Link

Method = Literal["ring", "all_gather", "all_to_all"]

_METHODS = (None, "ring", "all_gather", "all_to_all")
_KEYWORDS = """window chunk softcap alibi_slopes sinks dropout mask_mod score_mod deterministic sm_margin schedule
    backward_schedule""".split()  # noqa: SIM905
_MOST_GATHERED_BYTES = 2**30


def divide(
    size: int, length: int, q: Tensor, k: Tensor, options: Options, method: Method | None, team: int | None
) -> Division:
    heads, kv_heads = q.shape[2], k.shape[2]
    teams = team_sizes(size, heads, kv_heads)
    if team is not None and team not in teams:
        raise InvalidError(
            f"head_ranks is {team}: for {size} ranks and {heads} heads on {kv_heads}, it must be in {teams}"
        )
    if method is None and team is None:
        is_local = any(0 <= reach < length // size for reach in (options.window_left, options.chunk or -1))
        fits = 4 * length * q.shape[0] * kv_heads * k.shape[3] <= _MOST_GATHERED_BYTES
        by_heads_sends_less = teams[-1] == size and heads + max(kv_heads, size) <= kv_heads * size
        method = "ring" if is_local else "all_to_all" if by_heads_sends_less else "all_gather" if fits else "ring"
    return Division(
        size, length, heads, kv_heads, team or (teams[-1] if method == "all_to_all" else 1), method == "all_gather"
    )


class _SharedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, for_gradients: bool, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> Any:
        out, lse, rounds = passes.forward(q, k, v, for_gradients)
        ctx.passes = passes
        ctx.save_for_backward(k, v, *others, *(tensor for rows in rounds for tensor in rows))
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        (k, v, *saved), names, count = ctx.saved_tensors, ("q", "k", "v", *ctx.passes.others), len(Rows._fields)
        rounds = [Rows(*saved[first : first + count]) for first in range(len(ctx.passes.others), len(saved), count)]
        wanted = [name for name, is_wanted in zip(names, ctx.needs_input_grad[2:], strict=True) if is_wanted]
        found = ctx.passes.backward(k, v, rounds, d_out, d_lse, wanted)
        return None, None, *(found[name] if name in wanted else None for name in names)


def run(passes: Passes, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    inputs = q, k, v, *passes.others.values()
    return _SharedAttention.apply(passes, _ops.is_tracked(*inputs), *inputs)  # type: ignore[no-untyped-call]


_supported: set[Hashable] = set()


def _require_kernels(tensors: Tensors, options: Options, batch: int) -> None:
    """A rank with little work would otherwise meet a refusal later than the others, or never."""
    one_token = {
        name: x.new_empty((batch, 1, *x.shape[2:])) if name in _problem.ROWS else x for name, x in tensors.items()
    }
    problem = _problem.describe({name: _launch.readable(name, x) for name, x in one_token.items()}, options)
    problem.device = _launch.locate(tensors["q"])[0]
    kind = (
        options._replace(mods=None),
        problem.mask_mod,
        problem.score_mod,
        *((name, x.dtype, x.shape[2:]) for name, x in tensors.items()),
    )
    if kind not in _supported:
        _library.require_support(problem)
        _supported.add(kind)
    if _ops.is_tracked(*tensors.values()):
        _ops.require_gradients(tensors, options, False)
        _launch.require_backward_pass(one_token, options)


def _checked(
    q: Tensor, k: Tensor, v: Tensor, cuts: Sequence[int] | None, keywords: dict[str, Any]
) -> tuple[Tensors, Options]:
    for name in keywords.keys() - {"causal", "scale", *_KEYWORDS}:
        raise TypeError(f"flasht.distributed.attention takes no {name}; it takes {', '.join(_KEYWORDS)}")
    if cuts is not None and (len(cuts) < 2 or any(first > end for first, end in pairwise([0, *cuts]))):
        raise InvalidError("cu_seqlens must be at least two offsets that rise from 0 or more")
    if cuts is not None and q.dim() != 3:
        raise InvalidError(f"q has shape {tuple(q.shape)}: with cu_seqlens it must be [length, heads, dim]")
    tensors, options = describe_call(*(x if cuts is None else x[None] for x in (q, k, v)), **keywords)
    if tensors["q"].shape[1] != tensors["k"].shape[1] or tensors["k"].dtype.itemsize != 2:
        raise UnsupportedError("flasht.distributed takes 16-bit q, k and v of the same tokens")
    if step := _torch.padding_step(tensors, options):
        tensors = _torch.padded(tensors, step)
        options = options._replace(scale=q.shape[-1] ** -0.5) if options.scale is None else options
    _require_kernels(tensors, options, q.shape[0] if cuts is None else len(cuts) - 1)
    return tensors, options


@torch.compiler.disable  # type: ignore[misc]
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: Causal = False,
    scale: float | None = None,
    return_lse: bool = False,
    *,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    group: Any = None,
    method: Method | None = None,
    head_ranks: int | None = None,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Self-attention over a whole sequence, from each rank's share of it. Every rank of the group must call it.

    Args:
        q: this rank's share, as `shard` cuts it: [batch, tokens, heads, dim], or with cu_seqlens [tokens, heads, dim].
        k: likewise, with KV heads.
        v: likewise.
        cu_seqlens: the offsets of packed documents in the whole sequence.
        group: a process group; the default one if None.
        method: how keys meet queries. By default it is chosen from the shapes.
        head_ranks: how many neighbouring ranks share out the heads. The method then applies among such teams.
        options: window, chunk, softcap, alibi_slopes, sinks, dropout, mask_mod, score_mod, deterministic, sm_margin and
            the schedules, as for `flasht.attention` on the whole sequence.

    Returns:
        This rank's share of the output, or that and of the log-sum-exp.
    """
    link, call = Link(group), list[Any]()

    def look() -> tuple[dict[str, object], tuple[int, int]]:
        if method not in _METHODS:
            raise InvalidError(f"method is {method!r}: it must be one of {_METHODS}")
        cuts = None if cu_seqlens is None else torch.as_tensor(cu_seqlens).long().tolist()
        tensors, checked = _checked(q, k, v, cuts, options | {"causal": causal, "scale": scale})
        call.extend((tensors, checked, cuts))
        facts: dict[str, object] = checked._asdict() | {"cu_seqlens": cuts, "method": method, "head_ranks": head_ranks}
        for name, x in tensors.items():
            shape = (x.shape[0], "tokens", *x.shape[2:]) if name in _problem.ROWS else tuple(x.shape)
            facts |= {name: (shape, x.dtype), f"whether {name} needs a gradient": _ops.is_tracked(x)}
        return facts, (tensors["q"].shape[1], int(_dropout.new_seed(q.device)) if checked.dropout > 0 else 0)

    lengths, seeds = zip(*link.agree(look), strict=True)
    (tensors, checked, cuts), length = call, whole_length(lengths)
    if cuts and cuts[-1] > length:
        raise InvalidError(f"cu_seqlens ends at {cuts[-1]}, and the ranks have {length} tokens together")
    if checked.dropout > 0:
        tensors["dropout_seed_pointer"] = torch.tensor(seeds[:1], device=q.device)
    rows = [tensors.pop(name) for name in ("q", "k", "v")]
    division = divide(link.size, length, rows[0], rows[1], checked, method, head_ranks)
    out, lse = run(Passes(link, division, cuts or (0, length), tensors, checked), *rows)
    out = out[..., : v.shape[-1]]
    results = (out, lse) if cuts is None else (out[0], lse[0])
    return results if return_lse else results[0]
