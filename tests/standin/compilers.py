"""Triton's real compilers, which need no card. An entry is a kernel's module, name, arguments and options."""

import importlib
import os
import sys
from pathlib import Path
from unittest import mock

TRITON_ASCEND = Path(__file__).parents[2] / "build" / "triton-ascend"  # `make test-all` unpacks it there


def _kernels_of(entries):
    for module, name, arguments, options in entries:
        yield name, getattr(importlib.import_module(module), name), arguments, options


def compile_for_gpu(capability, entries):
    """Returns the shared memory that each kernel takes, by its name."""
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(mock.Mock(get_current_device=int, get_current_target=lambda: target))
    return [
        (name, kernel.warmup(*arguments, grid=(1,), **options).metadata.shared)
        for name, kernel, arguments, options in _kernels_of(entries)
    ]


def use_triton_ascend(scratch):
    """It replaces Triton, so call this in a process that has not imported that. Of CANN it needs only a version."""
    sys.path.insert(0, str(TRITON_ASCEND))
    (scratch / "x86_64-linux").mkdir()
    (scratch / "x86_64-linux" / "ascend_toolkit_install.info").write_text("version=8.5.0\n")
    os.environ |= {"ASCEND_HOME_PATH": str(scratch), "TRITON_CACHE_DIR": str(scratch / "cache")}
    return os.getpid()


def lower_for_npu(entries):
    """Returns each kernel's name, with what stopped its compilation."""
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("npu", "Ascend910B4", 0)
    triton.runtime.driver.set_active(mock.Mock(get_current_device=int, get_current_target=lambda: target))
    errors = []
    for name, kernel, arguments, options in _kernels_of(entries):
        try:
            kernel.warmup(*arguments, grid=(1,), **options)
        except Exception as error:
            errors.append((name, str(error)))
    return errors
