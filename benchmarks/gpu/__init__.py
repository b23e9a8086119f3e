"""The Hopper kernels.

kernels.py  the script that checks and times them on an H100
cases.py    the cases of that script
memory.py   the script that reads a training step's memory from the compiler, without a GPU
"""
