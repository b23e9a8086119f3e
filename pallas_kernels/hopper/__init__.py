"""The GEMM kernels for NVIDIA Hopper GPUs (sm_90a), built on `jmoe.pallas_kernels.gpu`.

They follow CUTLASS's warp-specialized GEMM. In each thread block, a producer warpgroup copies
operands from global memory into shared memory with the Tensor Memory Accelerator (TMA), and one or
two consumer warpgroups multiply them with wgmma, the asynchronous tensor core instruction. Read
`ring.py` first, since it explains how they synchronise.

architecture.py  the kernels that this folder offers

What the two GEMM kernels share:

pipeline.py      the persistent thread blocks, and the role of each warpgroup
ring.py          the ring of stages from the producer to the consumers
gather.py        gathering rows into a stage
mainloops.py     a consumer's loop along K, for 16-bit floats and for FP8

The kernels:

gemm.py          the GEMM, with these parts:
  config.py        its tile sizes and buffers
  scales.py        loading a step's scales
  epilogue.py      the epilogue's reads and stores
wgrad.py         the weight gradient
"""
