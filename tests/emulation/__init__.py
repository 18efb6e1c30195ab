"""An emulation of Transformer Engine on a CPU: its real Python, over kernels written in torch.

It shows what Megatron and Transformer Engine do with a layout, its shapes, its collectives and its checkpoint keys.
It cannot show anything of CUDA's kernels, streams, FP8 or NCCL.
"""
