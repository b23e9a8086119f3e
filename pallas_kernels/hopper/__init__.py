"""The kernels for NVIDIA Hopper GPUs (sm_90a), written in Mosaic GPU.

They follow CUTLASS's warp-specialized GEMM. In each thread block, a producer warpgroup copies
operands from global memory into shared memory with the Tensor Memory Accelerator (TMA), and one or
two consumer warpgroups multiply them with wgmma, the asynchronous tensor core instruction. A
warpgroup is 128 threads. Read `ring.py` first, since it explains how they synchronise.

architecture.py  the kernels that this folder offers
launch.py        launching a kernel, and its buffers in shared memory
tiles.py         the budget of shared memory, padding, and the choice of `tile_n`
staging.py       storing a tile to global memory through shared memory

What the two GEMM kernels share:

pipeline.py      the persistent thread blocks, and their order of tiles
ring.py          the ring of stages from the producer to the consumers
gather.py        gathering rows into a stage
mainloops.py     a consumer's loop along K, for 16-bit floats and for FP8

The kernels:

gemm.py          the GEMM, with these parts:
  operands.py      what XLA does to the operands first
  config.py        its tile sizes and buffers
  scales.py        loading a step's scales
  widen.py         widening quantized weights in shared memory
  epilogue.py      applying the epilogue, and storing its results
  lowerable.py     rewriting an epilogue into operations that Mosaic GPU can lower
wgrad.py         the weight gradient
quantize.py      quantizing weights and rows to FP8, as they lie and transposed
top_k.py         choosing and weighing each token's experts
dense_tiles.py   listing the experts that have a token, for decoding
"""

MINIMUM_JAX = (0, 11, 2)  # The kernels use parts of Mosaic GPU that older versions lack.
