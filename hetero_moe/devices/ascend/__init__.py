"""The Ascend device. Only `diagnosis` may be imported where torch_npu is absent."""
