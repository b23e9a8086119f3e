"""The files of a checkpoint. Nothing here knows what an MoE layer is.

checkpoint.py   a model in a folder or on the Hugging Face Hub
hf_config.py    config.json, whichever aliases its keys use
safetensors.py  one memory-mapped safetensors file
writer.py       writing a folder whole or not at all
"""
