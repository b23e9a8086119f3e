"""Models of the instructions that Pallas's GPU interpreter lacks. They serve only to test kernels.

Each follows the PTX manual, and names the section. So they check a kernel against the manual, and
not against the hardware. They patch private names of jax, and are installed only when the
interpreter is set up for an architecture that needs them.

mma.py      `mma.sync` and `cp.async`
tcgen05.py  block scales, and the products and commits of a pair of thread blocks
tma.py      the gather, and the copies and barriers that only a pair's first block tracks
"""
