"""A hash of a Python object's code and state that is equal across processes."""

import dis
import hashlib
import sys
import sysconfig
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_PROJECT_PACKAGES = ("a2lctc", "alfred_ext", "seq2seq")
"""Packages that `hash_object` identifies by name, because `hash_sources` hashes their code."""
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, type(...), PurePath)
_CLASS_METADATA = ("__doc__", "__firstlineno__", "__module__", "__slotnames__", "_abc_impl")


def hash_object(root: object) -> str:
    """Hash everything reachable from `root`: attributes, tensors, closures, and user code with its globals.

    An object whose class defines `get_fingerprint_state()` is represented by that method's result alone.
    Library classes and functions are hashed by name, and unpicklable handles, such as sockets, by type.
    """
    return _hash_graph(root, type(root).__module__.partition(".")[0], ChainMap())


def _hash_graph(root: object, root_package: str, visited: ChainMap[int, tuple[int, object]]) -> str:
    """Hash depth-first. `visited` maps an id to (index, object); holding the object prevents id reuse."""
    hasher, stack = hashlib.sha256(), list[Any]([root])
    while stack:
        value = stack.pop()
        if isinstance(value, _SCALAR_TYPES):
            hasher.update(ascii(value).encode() + b"\0")
        elif isinstance(value, bytes | bytearray):
            hasher.update(hashlib.sha256(value).digest())
        elif id(value) in visited:
            hasher.update(b"reference %d\0" % visited[id(value)][0])
        else:
            if type(value) not in (tuple, frozenset):  # The compiler may or may not share equal constants.
                visited[id(value)] = len(visited.maps[0]), value
            if type(value) in (set, frozenset):  # Iteration order varies with the process's hash seed.
                parts: list[Any] = sorted(
                    _hash_graph(item, root_package, visited.new_child()) for item in value
                )
            else:
                parts = list(_list_parts(value, root_package))
            hasher.update(f"{type(value).__qualname__} {len(parts)}\0".encode())
            stack += parts
    return hasher.hexdigest()[:16]


def _list_parts(value: Any, root_package: str) -> Iterable[object]:
    if hasattr(type(value), "get_fingerprint_state"):
        return [value.get_fingerprint_state()]
    if isinstance(value, type | FunctionType | ModuleType):
        return _list_definition_parts(value, root_package)
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if type(value) in (list, tuple):
        return value
    if type(value) is dict:
        return value.items()
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()
    if torch := sys.modules.get("torch"):
        if isinstance(value, torch.device):  # A run may be resumed on another device.
            return ()
        if isinstance(value, torch.jit.ScriptModule):
            return [dict(value.state_dict())]
        if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_meta:
            dense_tensor = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
            content = dense_tensor.cpu().flatten().contiguous().view(torch.uint8).numpy()
            return str(value.dtype), tuple(value.shape), hashlib.sha256(content).hexdigest()
    try:
        reduce_value = value.__reduce_ex__(4)
    except Exception:  # The exception type for an unpicklable object varies by library.
        return type(value), getattr(value, "__dict__", None)
    if isinstance(reduce_value, str):
        return reduce_value, getattr(value, "__wrapped__", None)
    return [*reduce_value[:3], *(list(items or ()) for items in reduce_value[3:5])]


def _list_definition_parts(value: type | FunctionType | ModuleType, root_package: str) -> Iterator[object]:
    module_name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    yield getattr(value, "__qualname__", module_name)
    if _is_library(module_name, root_package):
        yield module_name
        yield getattr(value, "__wrapped__", None)
    elif isinstance(value, ModuleType):
        yield {name: member for name, member in vars(value).items() if not name.startswith("__")}
    elif isinstance(value, type):
        yield value.__bases__
        yield {name: member for name, member in vars(value).items() if name not in _CLASS_METADATA}
    else:
        yield value.__code__, value.__defaults__, value.__kwdefaults__
        yield [cell.cell_contents for cell in value.__closure__ or () if cell != type(cell)()]
        yield list(_list_used_globals(value.__code__, value.__globals__))


def _list_used_globals(code: CodeType, namespace: Mapping[str, object]) -> Iterator[object]:
    names = (
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname == "LOAD_GLOBAL"
    )
    yield from (namespace[name] for name in names if name in namespace and not name.startswith("__"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_used_globals(constant, namespace)


@cache
def _is_library(module_name: str, root_package: str) -> bool:
    package = module_name.partition(".")[0]
    if package in _PROJECT_PACKAGES or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    directories = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
    return package != root_package and any(map(Path(file).is_relative_to, directories))
