"""Turns a mod's function into its text, by calling it on stand-ins that note each operation."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from flasht._library import MOD_AXES, MOD_FLOATS, MOD_INTEGERS, MOD_TABLES, UnsupportedError

_HIGHEST_PRODUCT_POWER = 8

# By PyTorch's names for them, which serve as functions and as methods.
_FORMS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "floor_divide": "{} // {}"},
    **{"remainder": "{} % {}", "pow": "{} ** {}", "neg": "-{}", "reciprocal": "1 / {}", "square": "{} ** 2"},
    **{"lt": "{} < {}", "le": "{} <= {}", "gt": "{} > {}", "ge": "{} >= {}", "eq": "{} == {}", "ne": "{} != {}"},
    **{"bitwise_and": "{} & {}", "bitwise_or": "{} | {}", "bitwise_xor": "{} ^ {}", "bitwise_not": "~{}"},
    **{"bitwise_left_shift": "{} << {}", "bitwise_right_shift": "{} >> {}", "logical_not": "~bool({})"},
    **{"logical_and": "bool({}) & bool({})", "logical_or": "bool({}) | bool({})", "logical_xor": "bool({}) ^ bool({})"},
    **{"minimum": "min({}, {})", "maximum": "max({}, {})", "where": "where({}, {}, {})", "relu": "max({}, 0)"},
    **{"rsqrt": "1 / sqrt({})", "sign": "int({0} > 0) - int({0} < 0)", "masked_fill": "where({1}, {2}, {0})"},
    **{"trunc": "where({0} < 0, ceil({0}), floor({0}))"},
    **{name: name + "({})" for name in ("abs", "floor", "ceil", "round", "exp", "exp2", "log", "log2", "log1p")},
    **{name: name + "({})" for name in ("sqrt", "tanh", "sigmoid", "sin", "cos")},
}
_OPERATORS = {
    **{"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{"pow": "pow", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
}
_SYNONYMS = {
    **{f"__{symbol}__": name for symbol, name in _OPERATORS.items()},
    **{f"__{name}__": name for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs")},
    **{"__invert__": "bitwise_not", "true_divide": "div", "min": "minimum", "max": "maximum", "absolute": "abs"},
}
_REFLECTED = {f"__r{symbol}__": name for symbol, name in _OPERATORS.items()} | {"__rdiv__": "div"}
_CASTS = {"bool": torch.bool, "int": torch.int32, "long": torch.int64, "float": torch.float32}


def _refuse(what: str, remedy: str) -> NoReturn:
    raise UnsupportedError(f"a mod cannot {what}: {remedy}")


class Trace:
    def __init__(self) -> None:
        self.statements: list[str] = []
        self.tables: list[Tensor] = []
        self.integers: list[int] = []
        self.floats: list[float] = []

    def bind(self, expression: str, dtype: torch.dtype | None = None) -> "Value":
        name = f"x{len(self.statements)}"
        self.statements.append(f"{name} = {expression};")
        return Value(self, name, dtype)

    def _number(self, number: float) -> str:
        """Only those that find no room among the kernel's parameters enter the text."""
        if isinstance(number, int) and -(2**31) <= number < 2**31 and len(self.integers) < MOD_INTEGERS:
            self.integers.append(number)
            return f"i{len(self.integers) - 1}"
        if not isinstance(number, int) and len(self.floats) < MOD_FLOATS:
            self.floats.append(number)
            return f"f{len(self.floats) - 1}"
        return f"({number})"

    def _table(self, tensor: Tensor) -> int:
        for number, known in enumerate(self.tables):
            if known is tensor:
                return number
        if len(self.tables) == MOD_TABLES:
            _refuse(f"read over {MOD_TABLES} tensors", "stack some of them into one")
        if tensor.dim() > MOD_AXES or tensor.is_complex():
            _refuse(f"read a {tensor.dtype} tensor of {tensor.dim()} axes", f"make it real, with at most {MOD_AXES}")
        self.tables.append(tensor)
        return len(self.tables) - 1

    def read(self, tensor: Tensor, indices: Sequence[Any]) -> "Value":
        if len(indices) > tensor.dim():
            _refuse(f"give {len(indices)} indices to a tensor of {tensor.dim()} axes", "give one for each axis")
        if any([size != 1 for size in tensor.shape[len(indices) :]]):
            _refuse(f"use a whole tensor of shape {tuple(tensor.shape)}", "give each axis an index, as in slopes[h]")
        names = [self.spell(index) for index in indices] + ["0"] * (max(tensor.dim(), 1) - len(indices))
        return self.bind(f"t{self._table(tensor)}[{', '.join(names)}]", tensor.dtype)

    def spell(self, operand: Any) -> str:
        if isinstance(operand, Value):
            return operand.name if operand.table is None else self.read(operand.table, operand.indices).name
        if isinstance(operand, Tensor):
            return self.read(operand, ()).name
        if isinstance(operand, bool):
            return f"bool({self._number(int(operand))})"
        if isinstance(operand, (int, float)):
            return self._number(operand)
        if hasattr(operand, "item") and getattr(operand, "shape", None) == ():  # NumPy's
            return self.spell(operand.item())
        _refuse(
            f"use a {type(operand).__name__}", "it computes one score at a time, from numbers and tensors' elements"
        )

    def index(self, tensor: Tensor, earlier: Sequence[Any], index: Any) -> "Value":
        indices = [*earlier, *(index if isinstance(index, tuple) else (index,))]
        if len(indices) >= tensor.dim():
            return self.read(tensor, indices)
        return Value(self, "", tensor.dtype, tensor, indices)

    def cast(self, operand: Any, dtype: torch.dtype | None) -> "Value":
        """Every float is a float32, and every narrow integer an int32."""
        if dtype is None:
            return self.bind(self.spell(operand))
        kind = "bool" if dtype == torch.bool else "long" if dtype == torch.int64 else "int"
        return self.bind(f"{'float' if dtype.is_floating_point else kind}({self.spell(operand)})", dtype)

    def _converted(self, operand: Any, targets: Sequence[Any]) -> "Value":
        for target in targets:
            if (isinstance(target, Value) and target.known_dtype is not None) or isinstance(target, Tensor):
                return self.cast(operand, target.dtype)
            if isinstance(target, Value):
                _refuse("take the dtype of a computed value", "name the dtype")
            if isinstance(target, torch.dtype):
                return self.cast(operand, target)
        return self.cast(operand, None)

    def _clamp(self, operand: Any, min: Any = None, max: Any = None) -> Any:
        raised = operand if min is None else self.apply("maximum", [operand, min], {})
        return raised if max is None else self.apply("minimum", [raised, max], {})

    def _constant(self, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> "Value":
        like, given = arguments[0], keywords.get("fill_value", arguments[-1])
        number = given if "full" in name or name == "new_tensor" else int("ones" in name)
        return self.cast(number, keywords.get("dtype", like.known_dtype))

    def apply(self, name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        if name in _REFLECTED:
            return self.apply(_REFLECTED[name], [arguments[1], arguments[0]], keywords)
        name = _SYNONYMS.get(name, name)
        if name in ("__getitem__", "getitem"):
            return self.index(arguments[0], (), arguments[1])
        if name in ("clamp", "clip", "clamp_min"):
            return self._clamp(*arguments, **keywords)
        if name == "clamp_max":
            return self._clamp(arguments[0], None, *arguments[1:], **keywords)
        if name in _CASTS:
            return self.cast(arguments[0], _CASTS[name])
        if name in ("to", "type", "type_as"):
            return self._converted(arguments[0], [*arguments[1:], *keywords.values()])
        if name in ("new_ones", "new_zeros", "new_full", "new_tensor", "ones_like", "zeros_like", "full_like"):
            return self._constant(name, arguments, keywords)
        if name == "div" and keywords.get("rounding_mode") == "floor":
            return self.apply("floor_divide", arguments, {})
        if name == "pow" and isinstance(arguments[1], int) and 1 <= arguments[1] <= _HIGHEST_PRODUCT_POWER:
            return self.bind(f"{self.spell(arguments[0])} ** {int(arguments[1])}")
        if name not in _FORMS:
            _refuse(f"use {name}", "see docs/mods.md for what it can, or compute that into a tensor beforehand")
        form = _FORMS[name]
        if any([value for value in keywords.values()]) or len(arguments) != (
            form.count("{}") or 1 + 2 * ("{2}" in form)
        ):
            _refuse(f"call {name} with these arguments", "give it its operands alone, without keywords")
        return self.bind(form.format(*[self.spell(argument) for argument in arguments]))


def _trace_in(arguments: Sequence[Any]) -> Trace | None:
    for argument in arguments:
        for item in argument if isinstance(argument, (tuple, list)) else (argument,):
            if isinstance(item, Value):
                return item.trace
    return None


def _dispatch(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    keywords = kwargs or {}
    record = _trace_in([*args, *keywords.values()])
    return function(*args, **keywords) if record is None else record.apply(function.__name__, args, keywords)


class _Everywhere(torch.overrides.TorchFunctionMode):
    """Without it, torch.compile does not look for stand-ins in a tuple of indices."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _dispatch(function, types, args, kwargs)


class Value:
    """Stands for a number in the kernel, or for a tensor that has only some of its indices yet."""

    device = None
    __array_ufunc__ = None  # so that NumPy's numbers leave an operation to us

    def __init__(
        self,
        trace: Trace,
        name: str,
        dtype: torch.dtype | None,
        table: Tensor | None = None,
        indices: Sequence[Any] = (),
    ) -> None:
        self.trace, self.name, self.known_dtype, self.table, self.indices = trace, name, dtype, table, indices

    @property
    def dtype(self) -> torch.dtype:
        return self.known_dtype or _refuse("take the dtype of a computed value", "name the dtype")

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _trace_in([*args, *(kwargs or {}).values()]) is None:
            return NotImplemented
        return _dispatch(function, types, args, kwargs)

    def __getitem__(self, index: Any) -> "Value":
        if self.table is None:
            _refuse("index a single number", "only captured tensors have axes")
        return self.trace.index(self.table, self.indices, index)

    def where(self, condition: Any, other: Any) -> Any:
        return self.trace.apply("where", [condition, self, other], {})

    def __bool__(self) -> NoReturn:
        _refuse(
            "use if, and, or, not, min, max or a < b < c", "use &, |, ~, torch.where, torch.minimum or torch.maximum"
        )

    def __index__(self) -> NoReturn:
        _refuse(
            "index a list, or turn a value into a Python number",
            "put the list into a tensor, and use torch's functions",
        )

    __int__ = __float__ = __index__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f"use {name}", "see docs/mods.md for what it can, or compute that into a tensor beforehand")


def _method(name: str) -> Callable[..., Any]:
    def method(self: Value, *arguments: Any, **keywords: Any) -> Any:
        return self.trace.apply(name, [self, *arguments], keywords)

    return method


for _name in (
    *(_FORMS.keys() - {"where"}),
    *(*_SYNONYMS, *_REFLECTED, *_CASTS, "to", "type", "type_as"),
    *("clamp", "clip", "clamp_min", "clamp_max", "new_ones", "new_zeros", "new_full", "new_tensor"),
):
    setattr(Value, _name, _method(_name))


def trace(function: Callable[..., Any], has_score: bool) -> tuple[str, Trace]:
    """Returns the text without its tables' types."""
    record = Trace()
    score = [Value(record, "score", torch.float32)] if has_score else []
    places = [Value(record, name, torch.int32) for name in ("b", "h", "q_idx", "kv_idx")]
    if torch.compiler.is_compiling():
        with _Everywhere():
            value = function(*score, *places)
    else:
        value = function(*score, *places)
    result = record.spell(value)
    return "".join(record.statements) + result, record
