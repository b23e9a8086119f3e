"""The model families that jmoe knows. A family is one `model_type` of transformers.

builtin.py        the table of families, which joins configs, namings and sparse layers
configs.py        from a family's config.json to an MoEConfig
dense.py          the family that each dense model is upcycled into
namings.py        what each family calls its tensors
passed_over.py    the warning about routing keys that a family does not read
sparse_layers.py  which decoder layers have an MoE layer
"""
