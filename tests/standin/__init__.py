"""A stand-in for CANN and a card, on which the real torch_npu runs. It shows nothing of speed or kernels' rounding.

`runtime.c` is the streams, events, graphs and memory. Device memory is host memory, and the vendor's kernels do
nothing; `kernels.py` queues a CPU model in the place of each, from `op_models.py`.
"""
