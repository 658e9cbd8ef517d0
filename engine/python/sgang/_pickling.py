"""Pickles what Horovod's scripts send, which may hold lambdas, and local functions and classes.

Horovod needs cloudpickle for that. It is used where it is installed, and otherwise this is.
"""

from __future__ import annotations

import builtins
import importlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from typing import Any

_FUNCTION_FIELDS = "__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__doc__"
# Python makes these again with the class.
_MADE_WITH_CLASS = "__dict__", "__weakref__", "__slots__", "_abc_impl"
_VIEWS = KeysView, ValuesView, ItemsView


def _is_importable(thing: Any) -> bool:
    found = sys.modules.get(thing.__module__)
    for part in thing.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is thing


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _new_function(code: bytes, scope: dict[str, Any], cells: Any) -> types.FunctionType:
    scope.setdefault("__builtins__", builtins)
    return types.FunctionType(marshal.loads(code), scope, closure=cells)


def _fill_function(function: types.FunctionType, state: tuple[Any, Any]) -> None:
    function.__globals__.update(state[0])
    _set_attributes(function, state[1])


def _new_cell() -> types.CellType:
    return types.CellType()


def _new_proxy(entries: dict[Any, Any]) -> Any:
    return types.MappingProxyType(entries)


def _set_attributes(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


class _Pickler(pickle.Pickler):
    """A thing is made first and filled in later, since what it holds may refer to it."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        # Functions of one module still share their globals when they have arrived.
        self._scopes: dict[int, dict[str, Any]] = {}

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        # Another rank may not have run the line of the script that defines a function.
        if kind is types.FunctionType and (
            thing.__module__ == "__main__" or not _is_importable(thing)
        ):
            return self._reduce_function(thing)
        if isinstance(thing, type) and thing.__module__ != "builtins" and not _is_importable(thing):
            return self._reduce_class(thing)
        if kind is types.CellType:
            contents = {} if thing == _new_cell() else {"cell_contents": thing.cell_contents}
            return _new_cell, (), contents, None, None, _set_attributes
        if isinstance(thing, types.ModuleType):
            return importlib.import_module, (thing.__name__,)
        if kind in (staticmethod, classmethod):
            return kind, (thing.__func__,)
        if kind is property:
            return kind, (thing.fget, thing.fset, thing.fdel, thing.__doc__)
        if kind is types.MappingProxyType:
            return _new_proxy, (dict(thing),)
        if kind.__module__ == "builtins" and isinstance(thing, _VIEWS):
            return list, (list(thing),)
        return NotImplemented

    def _reduce_function(self, function: types.FunctionType) -> Any:
        own = function.__globals__
        scope = self._scopes.setdefault(id(own), {"__name__": own.get("__name__")})
        used = {name: own[name] for name in _names_in(function.__code__) if name in own}
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS} | vars(function)
        arguments = marshal.dumps(function.__code__), scope, function.__closure__
        return _new_function, arguments, (used, fields), None, None, _fill_function

    def _reduce_class(self, kind: type) -> Any:
        first = {
            name: vars(kind)[name] for name in ("__module__", "__slots__") if name in vars(kind)
        }
        rest = {
            name: value
            for name, value in vars(kind).items()
            if name not in _MADE_WITH_CLASS and not isinstance(value, types.MemberDescriptorType)
        }
        return type(kind), (kind.__name__, kind.__bases__, first), rest, None, None, _set_attributes


def dumps(thing: object) -> bytes:
    try:
        cloudpickle = importlib.import_module("cloudpickle")
    except ImportError:
        file = io.BytesIO()
        _Pickler(file).dump(thing)
        return file.getvalue()
    return bytes(cloudpickle.dumps(thing))
