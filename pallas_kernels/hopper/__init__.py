"""The kernels for NVIDIA Hopper GPUs (sm_90a), written in Mosaic GPU.

They follow CUTLASS's warp-specialized GEMM. In each thread block, a producer warpgroup copies
operands from global memory into shared memory with the Tensor Memory Accelerator (TMA), and one or
two consumer warpgroups multiply them with wgmma, the asynchronous tensor core instruction. A
warpgroup is 128 threads. Read `pipeline.py` first, since it explains how they synchronise.

architecture.py  the kernels that this folder offers
pipeline.py      the persistent thread blocks, and the ring of stages from producer to consumers
mainloops.py     a consumer's loop along K, for 16-bit floats and for FP8
staging.py       storing a tile to global memory through shared memory
gemm.py          the GEMM kernel, with its epilogue
wgrad.py         the weight gradient kernel
config.py        the GEMM kernel's tile sizes and buffers
tiles.py         the budget of shared memory, and the choice of `tile_n`
operands.py      what XLA does to the operands before the GEMM kernel reads them
dequantize.py    dequantizing weights in shared memory, for weight-only recipes
lowerable.py     rewriting an epilogue into operations that Mosaic GPU can lower
"""

MINIMUM_JAX = (0, 11, 2)  # The kernels use parts of Mosaic GPU that older versions lack.
