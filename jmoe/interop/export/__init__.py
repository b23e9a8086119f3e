"""Quantizes a whole model for a *target*: the program that will load the result.

quantize.py    quantize_checkpoint and quantize_stream, the public functions
converter.py   quantizes one tensor at a time
caster.py      rounds one tensor at a time to bfloat16
exclusions.py  the modules that stay as they are
roles.py       tells from a tensor's name what the tensor is for
targets.py     the tensor names and the config that each target expects for each format
"""
