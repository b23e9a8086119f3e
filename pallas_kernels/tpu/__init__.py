"""The kernels for TPU v5e and later, written in Pallas for the Mosaic compiler.

A TPU core runs the steps of a grid one after another. Around each step, Pallas copies the windows
that the `pl.BlockSpec`s name between HBM and VMEM, the core's own memory, one step ahead, and it
skips the copy of a window that has not moved. The matrix unit (MXU) multiplies what lies in VMEM.
Only `gather.py` starts copies of its own, so all explicit synchronisation is there.

architecture.py  the kernels that this folder offers
gemm.py          the GEMM kernel
mlp.py           the fused MLP: both forward GEMMs in one kernel
wgrad.py         the weight gradient kernel
tiling.py        cutting a GEMM's arrays into the windows of each grid step
call.py          launching a kernel over the row tiles, with its use of VMEM and its cost
steps.py         one grid step of a GEMM: load, multiply, apply the epilogue, store
dots.py          one tile's matrix multiplication, for floats and for every kind of codes
dequantize.py    turning codes into floats in VMEM
gather.py        fetching a tile's rows by token, with one DMA for each row
chips.py         what differs between TPU generations
"""
