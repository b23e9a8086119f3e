"""The GEMM kernels for NVIDIA Blackwell GPUs (sm_100a), built on `jmoe.pallas_kernels.gpu`.

A thread block has three warpgroups. The loader copies operands into shared memory with the Tensor
Memory Accelerator (TMA). The multiplier issues `tcgen05.mma`, the asynchronous tensor core
instruction, which sums in tensor memory. The consumer takes the sums from there and stores the
results. Read `ring.py` first, since it explains how they synchronise.

architecture.py  the kernels that this folder offers

What the two GEMM kernels share:

pipeline.py      the persistent thread blocks, and the role of each warpgroup
ring_type.py     the buffers in shared memory and in tensor memory, and how many of them fit
ring.py          handing stages from the loader to the multiplier, and sums on to the consumer
scales.py        loading scales from global memory
scale_tiles.py   writing them to shared memory, in the order that the tensor cores read
sums.py          the consumer's reads of tensor memory, and promoting sums to float32 totals

The kernels:

gemm.py          the GEMM, with these parts:
  config.py        its operands, tile sizes and buffers
  pairs.py         the row tiles that a pair of thread blocks takes together
  epilogue.py      the epilogue's reads and stores
wgrad.py         the weight gradient
"""
