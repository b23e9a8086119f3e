"""Quantizes a whole model for a *target*: the program that will load the result.

quantize.py   quantize_checkpoint and quantize_stream, the public functions
converter.py  converts one tensor at a time
roles.py      tells from a tensor's name what the tensor is for
targets.py    the tensor names and the config that each target expects for each format
"""
