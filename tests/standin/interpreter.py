"""Triton's interpreter, which runs the fused kernels for both stand-ins."""

import os
from dataclasses import replace
from types import SimpleNamespace

from hetero_moe.weights.tensor import to_bfloat16


class _Index(int):
    """A loop's variable. The compiler makes it a tensor, which fla's kernels rely on."""

    def to(self, dtype):
        return self


def allow_casts_of_indices(kernel):
    kernel.fn.__globals__["range"] = lambda *bounds: map(_Index, range(*bounds))


def start():
    """Returns its module. Call it in a process that has not yet imported Triton.

    The interpreter multiplies bfloat16's bit patterns as integers, and truncates to it where a card rounds. It also
    spends most of its time on checks of overflow, and on patching the language anew for each call."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder

    def cast(self, source, kind, usual=builder.cast_impl):
        if source.dtype.scalar == kind.scalar:
            return source
        if (source.dtype.scalar, kind.scalar) == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle((source.data.astype("u4") << 16).view("f4"), tl.float32)
        if (source.dtype.scalar, kind.scalar) == (tl.float32, tl.bfloat16):
            return interpreter.TensorHandle(to_bfloat16(source.data.copy()).view("u2"), tl.bfloat16)
        if tl.bfloat16 in (source.dtype.scalar, kind.scalar):
            return cast(self, cast(self, source, tl.float32), kind)
        return usual(self, source, kind)

    def dot(self, a, b, *more, usual=builder.create_dot):
        return usual(self, *(cast(self, x, tl.float32) if x.dtype.is_floating() else x for x in (a, b)), *more)

    def load(self, pointers, mask, *more, usual=builder.create_masked_load):
        return usual(self, pointers, interpreter.TensorHandle(mask.data.astype(bool), tl.int1), *more)

    builder.create_masked_load = load  # a mask that is made with a scalar's comparison comes out as integers
    builder.cast_impl, builder.create_dot = cast, dot
    builder.create_fp_to_fp = lambda self, source, kind, _: cast(self, source, kind)
    builder.create_si_to_fp = cast
    shared = interpreter.interpreter_builder
    shared.options = replace(shared.options, sanitize_overflow=False)
    for globals in (tl, tl.core):
        interpreter._patch_lang(SimpleNamespace(__globals__={"tl": globals}))
    interpreter._patch_lang = lambda _: SimpleNamespace(restore=lambda: None)
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # Triton 3.6's own fails from NumPy 2.4 on
    return interpreter
