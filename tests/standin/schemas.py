"""Holding every vendor call, as our code spells it, to the op schemas of the older releases that we support."""

import functools
import re

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from tests.standin.build import WHEELS

OLDER = ("2.8.0", "2.9.0")
_libraries = []


@functools.cache
def _library(version):
    return (WHEELS / version / "torch_npu" / "lib" / "libtorch_npu.so").read_bytes()


@functools.cache
def _declared(version, name):
    """That release's op, with no kernel."""
    # From the library itself: the YAML beside it spells some of them otherwise.
    found = re.findall(rf"{name}(?<=\0{name})(?:\.\w+)?\([^\0]*\) -> [^\0]*".encode(), _library(version))
    schemas = [schema.decode() for schema in found]
    assert schemas, f"torch_npu {version} has no {name}"
    _libraries.append(torch.library.Library(namespace := f"npu_{version.replace('.', '_')}", "FRAGMENT"))
    for schema in dict.fromkeys(schemas):
        _libraries[-1].define(schema)
    return getattr(getattr(torch.ops, namespace), name)


class OlderSchemas(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if match := re.fullmatch(r"npu\.(\w+)(\.\w+)?", str(function)):
            self.seen.add(match[1])
            with _disable_current_modes():
                given, named = tree_map(lambda x: torch.empty(0) if isinstance(x, torch.Tensor) else x, (args, kwargs))
                for version in OLDER:
                    with pytest.raises(NotImplementedError):  # the arguments were accepted; a misfit is a RuntimeError
                        _declared(version, match[1])(*given, **named)
        return function(*args, **kwargs)
