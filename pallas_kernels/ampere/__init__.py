"""The GEMM kernels for NVIDIA's Ampere, Ada and consumer Blackwell GPUs (sm_80, 86, 89 and 120).

They follow CUTLASS's multistage GEMM. A thread block is one warpgroup, which starts the copies of
later steps and then multiplies the current one with `mma.sync`, from registers. Two thread blocks
share an SM where its memory allows, so that one multiplies while the other waits or stores. Read
`pipeline.py` first, since it explains every wait.

architecture.py  the kernels that this folder offers
chips.py         what the chips differ in

What the two GEMM kernels share:

layouts.py       which thread holds which element of a tile
instructions.py  the instructions that Pallas lacks
pipeline.py      the loop along K, with its stages in shared memory
stores.py        storing a tile

The kernels:

gemm.py          the GEMM, with these parts:
  config.py        its tile sizes and buffers
  products.py      one step's product, with its scales
  widen.py         widening codes in registers, two at a time
  requantize.py    quantizing the hidden activation
wgrad.py         the weight gradient
"""
