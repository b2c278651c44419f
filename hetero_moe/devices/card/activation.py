"""An expert's activation, in plain torch."""

from torch import Tensor
from torch.nn.functional import silu

from hetero_moe.devices.ops import Swiglu


def activate(form: Swiglu, gate: Tensor, up: Tensor) -> Tensor:
    if form == Swiglu():
        return silu(gate) * up
    capped = gate.float().clamp(max=form.limit)
    held = up.float().clamp(-form.limit, form.limit)
    return (capped * (capped * form.sharpness).sigmoid() * (held + form.up_offset)).to(gate.dtype)
