"""Quantizes a whole model for a *target*: the program that will load the result.

quantize.py       quantize_checkpoint and quantize_stream, the public functions
source.py         reads a checkpoint's tensors, whether they are floats or codes
converter.py      quantizes one tensor at a time
caster.py         rounds one tensor at a time to bfloat16
exclusions.py     the modules that stay as they are
float_modules.py  the list of those modules in the config, under every name that a loader uses
roles.py          tells from a tensor's name what the tensor is for
targets.py        the tensor names and the config that each target expects for each format
support.py        which target loads which family
granite.py        rewrites a Granite model as the Mixtral model that computes the same
"""
