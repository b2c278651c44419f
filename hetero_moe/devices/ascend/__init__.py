"""The Ascend device. Only `diagnosis` and `traits` may be imported where torch_npu is absent."""
