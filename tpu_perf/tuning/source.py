"""Tells that a function is unchanged from its bytecode, which is far quicker than tracing it."""

import dis
import sys
from functools import partial
from types import CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

_LIBRARIES = {"jax", "numpy", "math", "functools", "itertools", "typing"}
_OPAQUE_BUILTINS = {"open", "input", "eval", "exec", "globals", "__import__"}


def source_of(value: Any) -> Any:
    """Plain data that holds a function's bytecode, and every value and helper that it can reach.

    Raises:
        ValueError: If it reaches an array, an object, or a module outside `_LIBRARIES`.
        RecursionError: If it reaches itself.
    """
    kind = type(value)
    if kind in (NoneType, EllipsisType, bool, int, float, str, bytes):
        return value
    if kind in (tuple, list, dict):
        return kind, [*map(source_of, value.items() if kind is dict else value)]
    if kind is slice:
        return kind, source_of([value.start, value.stop, value.step])
    if kind is partial:
        return kind, source_of([value.func, value.args, value.keywords])
    if kind is CodeType:
        names = value.co_names, value.co_varnames, value.co_freevars
        return value.co_code, value.co_exceptiontable, names, source_of(value.co_consts)
    name = str(getattr(value, "__name__", ""))
    module = name if kind is ModuleType else str(getattr(value, "__module__", ""))
    is_importable = kind is ModuleType or getattr(sys.modules.get(module), name, None) is value
    if is_importable and module.partition(".")[0] in _LIBRARIES:
        return module, name
    if kind is not FunctionType:
        raise ValueError(f"cannot see into a {kind.__name__}")
    used = {name: value.__globals__.get(name) for name in sorted(_names_in(value.__code__))}
    closure = [cell.cell_contents for cell in value.__closure__ or ()]
    defaults = value.__defaults__, value.__kwdefaults__
    return source_of([value.__code__, used, closure, defaults, vars(value)])


def _names_in(code: CodeType) -> set[str]:
    if dis.opmap["IMPORT_NAME"] in code.co_code[::2] or _OPAQUE_BUILTINS & {*code.co_names}:
        raise ValueError(f"{code.co_name} reads from outside its code")
    return {*code.co_names}.union(*(_names_in(x) for x in code.co_consts if type(x) is CodeType))
