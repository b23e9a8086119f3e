"""Models of the instructions that Pallas's GPU interpreter lacks. They serve only to test kernels.

Each follows the PTX manual, and names the section. So they check a kernel against the manual, and
not against the hardware. They patch private names of jax, and are installed only when the
interpreter is set up for an architecture that needs them.
"""
