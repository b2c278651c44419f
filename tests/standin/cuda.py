"""A stand-in for a GPU. Tensors are the CPU's, Triton interprets the kernels, and a graph repeats what was recorded.

A replay runs none of the device's Python, and reading a value or a host array under capture is an
error, so a step that a real graph would get wrong goes wrong here. There is no concurrency.
"""

import ctypes
import os
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.standin.interpreter import allow_casts_of_indices
from tests.standin.interpreter import start as start_interpreter

IS_REAL = os.environ.get("HETERO_MOE_TEST_GPU") == "1"  # tools/check_on_gpu.sh sets it
_recording, _wide = [], []
registered = {}  # ranges of addresses, by their starts
_SYNCING = {"_local_scalar_dense", "nonzero", "lift_fresh", "masked_select", "_unique2", "bincount"}


class _Recorder(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        assert name not in _SYNCING, f"{name} cannot be captured"
        if op.is_view or name.startswith(("empty", "_unsafe_view")):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            _recording[0].append(lambda: op(*args, **kwargs))
            return args[0]
        # As on a card, nothing runs yet. A trial on zeros gives the outputs their shapes.
        result = op(*tree_map_only(torch.Tensor, torch.zeros_like, args), **kwargs)

        def work():
            for output, value in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                output.copy_(value)

        _recording[0].append(work)
        return result


class _Graph(list):
    def replay(self):
        for work in self:
            work()


@contextmanager
def _capture(graph, pool, stream, capture_error_mode):
    _recording.append(graph)
    try:
        with _Recorder():
            yield
    finally:
        _recording.clear()


def _synchronize():
    assert not _recording, "a sync under capture"


def _in_stream(work):
    """A call of the driver. Under capture, what it would read is not there yet."""

    def call(stream, *arguments):
        _recording[0].append(lambda: work(*arguments)) if _recording else work(*arguments)
        return 0

    return call


@_in_stream
def _host_function(function, argument):
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function.value)(argument)


@_in_stream
def _write_value(address, value, flags):
    ctypes.c_uint32.from_address(address.value).value = value


@_in_stream
def _wait_value(address, value, flags):
    deadline = time.monotonic() + 60
    while ctypes.c_uint32.from_address(address.value).value != value:
        assert time.monotonic() < deadline, "a card would hang here"
        time.sleep(1e-4)


def _register(address, size, flags):
    pages = range(address.value, address.value + size.value)
    assert pages.start % 4096 == pages.stop % 4096 == 0
    if any(each.start < pages.stop and pages.start < each.stop for each in registered.values()):
        return 712  # CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
    registered[pages.start] = pages
    return 0


def _unregister(address):
    del registered[address.value]
    return 0


def _empty(*shape, pin_memory=False, _usual=torch.empty, **options):
    """NaN, for whoever reads before writing."""
    assert not (pin_memory and _recording), "pinned memory allocated under capture"
    with _disable_current_modes():
        tensor = _usual(*shape, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() and tensor.numel() < 1 << 22 else tensor


def install(has_flags=True):
    """In a process that has not yet imported Triton."""
    if IS_REAL:
        return os.getpid()
    interpreter = start_interpreter()
    from triton.runtime.autotuner import Autotuner

    from hetero_moe.devices.card.choices import OpChoices
    from hetero_moe.devices.cuda import diagnosis, experts, runtime

    OpChoices.checks_values = False  # they would double each test's time, and have tests of their own

    def launch(kernel, *arguments, grid, warmup, usual=interpreter.InterpretedFunction.run, **options):
        assert callable(grid) or (all(grid) and max(grid[1:], default=0) < 65536)
        if kernel.fn.__module__.startswith("fla"):
            allow_casts_of_indices(kernel)
        work = lambda: usual(kernel, *arguments, grid=grid, warmup=warmup, **options)  # noqa: E731
        _recording[0].append(work) if _recording else work()

    interpreter.InterpretedFunction.run = launch
    Autotuner._bench = lambda *_, **__: [0, 0, 0]  # fla's kernels take their first configuration
    # The interpreter's time goes by the number of programs.
    _wide.append(mock.patch.multiple(experts, _ROWS=256, _DECODE_ROWS=256))
    _wide[0].start()
    torch.empty, diagnosis.faults, runtime.CudaRuntime.device = _empty, list, "cpu"
    driver = SimpleNamespace(cuLaunchHostFunc=_host_function, cuStreamWaitValue32_v2=_wait_value)
    driver.cuMemHostRegister_v2, driver.cuMemHostUnregister = _register, _unregister
    driver.cuStreamWriteValue32_v2 = _write_value if has_flags else lambda *_: 801  # CUDA_ERROR_NOT_SUPPORTED
    runtime.ctypes = SimpleNamespace(CDLL=lambda _: driver, c_void_p=ctypes.c_void_p, c_size_t=ctypes.c_size_t)
    runtime.cuda = mock.create_autospec(torch.cuda)  # so that a wrong name or argument is an error
    runtime.cuda.configure_mock(CUDAGraph=_Graph, graph=_capture)
    runtime.cuda.Stream = lambda: SimpleNamespace(synchronize=_synchronize, cuda_stream=1)
    answers = {
        "device_count": 8,
        "get_device_name": "stand-in",
        "get_device_capability": (9, 0),
        "mem_get_info": (2**34,) * 2,
    }
    for name, answer in answers.items():
        getattr(runtime.cuda, name).return_value = answer
    return os.getpid()


def tasks_of(work):
    """How many kernels, copies and signals it asks for. Tensors are all the CPU's, so a copy is known by being
    non-blocking. A torch op counts as one kernel."""
    from triton.runtime import interpreter

    from hetero_moe.devices.cuda.runtime import CudaRuntime

    kernels, copies = [], []

    class Counter(_Recorder):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            name = op.overloadpacket.__name__
            if not op.is_view and not name.startswith(("empty", "_unsafe_view", "lift_fresh")):
                (copies if name == "copy_" and args[2:] == (True,) else kernels).append(name)
            return op(*args, **kwargs or {})

    def launch(*arguments, usual=interpreter.InterpretedFunction.run, **options):
        kernels.append("triton")
        with _disable_current_modes():
            usual(*arguments, **options)

    with (
        mock.patch.object(interpreter.InterpretedFunction, "run", launch),
        mock.patch.object(CudaRuntime, "_queue", autospec=True, side_effect=CudaRuntime._queue) as calls,
        Counter(),
    ):
        work()
    return len(kernels), len(copies), calls.call_count


def launches_of(function, *arguments):
    """The kernels that the function asks for, none of which is run."""
    entries = []

    def note(kernel, *arguments, grid, warmup, **options):
        plain = [each.dtype if isinstance(each, torch.Tensor) else each for each in arguments]
        entries.append((kernel.fn.__module__, kernel.fn.__name__, plain, options))

    _wide[0].stop()
    zeros = lambda *shape, pin_memory=False, **options: torch.zeros(*shape, **options)  # noqa: E731
    with mock.patch("triton.runtime.interpreter.InterpretedFunction.run", note), mock.patch("torch.empty", zeros):
        function(*arguments)
    _wide[0].start()
    return entries
