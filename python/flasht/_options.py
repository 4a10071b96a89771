"""The arguments that are not arrays, checked and put in the form that the C library and the custom ops take."""

import operator
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple, cast

from flasht import _library
from flasht._library import InvalidError

Causal = bool | Literal["bottom_right", "top_left"]
Schedule = str | Mapping[str, str | int] | None

_INTEGERS: tuple[type, ...] = (int,)
TENSOR: tuple[type, ...] = ()
if find_spec("torch"):
    import torch

    from flasht._derivatives import require_constant

    TENSOR = (torch.Tensor,)
    _INTEGERS += (torch.SymInt,)  # converting one would fix an exported graph's length

ALIGNMENTS: dict[object, int] = {
    False: _library.CAUSAL_NONE,
    True: _library.CAUSAL_BOTTOM_RIGHT,
    "bottom_right": _library.CAUSAL_BOTTOM_RIGHT,
    "top_left": _library.CAUSAL_TOP_LEFT,
}


class Origin(NamedTuple):
    """Where a call's tensors lie in a larger attention, of which it computes a share."""

    row: int | None = None  # the position of the first query
    key: int = 0
    batch: int = 0
    head: int = 0
    heads: int = 0  # all the query heads, for dropout; 0 stands for the call's own


class Mods(NamedTuple):
    """Each mod's text and numbers. Its tables are among the call's arrays."""

    mask_mod: str
    mask_integers: tuple[int, ...]
    mask_floats: tuple[float, ...]
    score_mod: str
    score_integers: tuple[int, ...]
    score_floats: tuple[float, ...]


class Options(NamedTuple):
    """Exported graphs store these in order, so a new one goes just before `mods`, which only its own ops take."""

    causal: int = _library.CAUSAL_NONE
    scale: float | None = None
    window_left: int = -1
    window_right: int = -1
    chunk: int = 0
    softcap: float = 0.0
    dropout: float = 0.0
    longest_q: int = -1
    longest_kv: int = -1
    block_mask_rows: int = 128
    block_mask_keys: int = 128
    splits: int = 0
    rotary_interleaved: bool = False
    deterministic: bool = False
    schedule: str = ""
    backward_schedule: str = ""
    quantize: bool = False
    out_dtype: int = 0  # where q does not say
    sm_margin: int = 0
    invariant: bool = False
    draft_mask: bool = False  # the mask is one
    origin: tuple[int, ...] = ()  # an Origin's fields, with -1 for no row
    mods: Mods | None = None


def alignment(causal: Causal) -> int:
    if causal is True or causal is False:
        return ALIGNMENTS[causal]
    found = ALIGNMENTS.get(causal.lower().replace("-", "_") if isinstance(causal, str) else causal)
    if found is None:
        raise InvalidError(f"causal is {causal!r}: it must be False, True, 'bottom_right' or 'top_left'")
    return found


def out_dtype_code(dtype: object) -> int:
    codes = {"None": 0, "float16": _library.FP16, "bfloat16": _library.BF16}
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in codes:
        raise InvalidError(f"out_dtype is {dtype}: it must be float16 or bfloat16")
    return codes[name]


def whole(name: str, size: Any) -> int:
    if isinstance(size, _INTEGERS):
        return cast(int, size)
    try:
        return operator.index(size)
    except TypeError:
        raise TypeError(f"{name} takes whole numbers, not {size!r}") from None


def real(name: str, number: Any) -> float:
    if type(number) is float:
        return number
    if isinstance(number, TENSOR):
        require_constant(name, cast(Any, number))
    return float(number)


def sides(name: str, value: object, form: str) -> tuple[int, int]:
    if isinstance(value, TENSOR):
        value = cast(Any, value).tolist()
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise InvalidError(f"{name} is {value!r}: it must be {form}")
    return whole(name, value[0]), whole(name, value[1])


def pair(name: str, value: Any) -> tuple[Any, Any]:
    """For queries and for keys."""
    if not isinstance(value, (tuple, list)):
        return value, value
    if len(value) != 2:
        raise TypeError(f"{name} must be one value, or a pair of them for queries and keys")
    return value[0], value[1]


def given_results(out: Any, with_lse: bool) -> dict[str, Any]:
    """By their names in the problem."""
    if not isinstance(out, (tuple, list)):
        return {} if out is None else {"out": out}
    if len(out) != 2 or not with_lse:
        raise TypeError("out must be one array, or with return_lse a pair for the output and the LSE")
    return {name: array for name, array in (("out", out[0]), ("lse", out[1])) if array is not None}


def origin_fields(origin: Origin | None) -> tuple[int, ...]:
    if origin is None:
        return ()
    row, key, batch, head, heads = origin
    if row is not None and row < 0:
        raise InvalidError(f"origin.row is {row}: it must be 0 or more, or None")
    first_row = -1 if row is None else whole("origin", row)
    return first_row, whole("origin", key), whole("origin", batch), whole("origin", head), whole("origin", heads)


def length_hint(length: object) -> int:
    """A tensor counts as none: reading it would wait for the GPU."""
    # In this order, since the compiler cannot look up attributes of a symbolic integer, nor always of a tensor.
    is_array = not isinstance(length, _INTEGERS) and (isinstance(length, TENSOR) or hasattr(length, "__dlpack__"))
    return -1 if length is None or is_array else whole("max_seqlen", length)


def schedule_text(schedule: Schedule) -> str:
    if schedule is None or isinstance(schedule, str):
        return schedule or ""
    if not isinstance(schedule, Mapping):
        raise TypeError(f"schedule is a {type(schedule).__name__}, not a string or a mapping")
    return ",".join(f"{name}={value}" for name, value in schedule.items())
