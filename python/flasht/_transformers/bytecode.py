"""Reads which names a class's code uses. Bytecode serves where source is missing, as in a notebook."""

from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType


def methods(owner: type) -> list[FunctionType]:
    """Those that the class itself defines, and those that their decorators hold."""
    found: list[FunctionType] = []
    pending = [getattr(member, "__func__", member) for member in vars(owner).values()]
    while pending:
        function = pending.pop()
        if isinstance(function, FunctionType) and function not in found:
            found.append(function)
            pending.append(getattr(function, "__wrapped__", None))
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # an empty cell
                    pending.append(cell.cell_contents)
    return found


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def names(function: FunctionType) -> set[str]:
    """Of the globals and attributes that it uses."""
    return {name for code in _with_nested(function.__code__) for name in code.co_names}


def used_globals(function: FunctionType) -> list[object]:
    return [function.__globals__[name] for name in names(function) if name in function.__globals__]


def parameters(function: FunctionType) -> set[str]:
    code = function.__code__
    return set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def constants(function: FunctionType) -> list[object]:
    return [constant for code in _with_nested(function.__code__) for constant in code.co_consts]


def strings(function: FunctionType) -> set[str]:
    """Its string constants, among which are the keywords that it passes."""
    groups = (constant if isinstance(constant, tuple) else (constant,) for constant in constants(function))
    return {item for group in groups for item in group if isinstance(item, str)}


def calls_attention_interface(function: FunctionType) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in names(function)
