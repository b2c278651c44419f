"""Static and dynamic W8A8 on the int8 matmul."""

import torch
import torch_npu
from torch import Tensor

from hetero_moe.devices.ascend.runtime import upload_nz
from hetero_moe.devices.card.linear import Linear, Linears
from hetero_moe.devices.card.runtime import upload, upload_bias
from hetero_moe.weights.tensor import Floats
from hetero_moe.weights.weight import Int8Scales


class AscendLinears(Linears):
    def _dynamic(self, levels: Tensor, scales: Tensor, bias: Floats) -> Linear:
        matrix, scales, added = upload_nz(levels), upload(scales), upload_bias(bias, self._dtype)

        def linear(x: Tensor) -> Tensor:
            x, token_scales = torch_npu.npu_dynamic_quant(x)
            y: Tensor = torch_npu.npu_quant_matmul(
                x, matrix, scales, pertoken_scale=token_scales, output_dtype=self._dtype
            )
            return y if added is None else y + added

        return linear

    def _static(self, levels: Tensor, int8: Int8Scales) -> Linear:
        inputs = levels.shape[1]
        # The op wants the reciprocal in 16 bits. Undoing that rounding in the output's scales costs nothing.
        factor = torch.tensor(1 / int8.input_scale, dtype=self._dtype)
        scales = torch.from_numpy(int8.scales) / (int8.input_scale * factor.item())
        if self._dtype is torch.float16:
            scales = scales.view(torch.int32).long()  # as the op takes them for that output
        factors = upload(factor.expand(inputs))
        offsets = upload(torch.full((inputs,), int8.input_offset), self._dtype)
        matrix, scales, biases = upload_nz(levels), upload(scales), upload(int8.biases)

        def linear(x: Tensor) -> Tensor:
            x = torch_npu.npu_quantize(x, factors, offsets, torch.qint8, -1, False)
            y: Tensor = torch_npu.npu_quant_matmul(x, matrix, scales, bias=biases, output_dtype=self._dtype)
            return y

        return linear
