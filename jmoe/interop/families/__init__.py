"""The model families that jmoe knows. A family is one `model_type` of transformers.

The files above `builtin.py` each hold the families of one kind. There, a function that is named
after a family is its `Family.config`, and an absent key has the default that transformers gives it.

like_mixtral.py   routed experts alone
like_qwen.py      a softmax router, and perhaps a gated shared expert
like_deepseek.py  a shared expert, and mostly a sigmoid router with a selection bias
after_deepseek.py those layers in the models of other makers
shared_expert.py  the other families with a shared expert
own_shared.py     a shared expert with a clamp or a weight of its own
with_norms.py     norms, projections or a bias around the experts
two_stacks.py     two series of layers, such as an encoder's and a decoder's
builtin.py        the table that joins those
model_types.py    the other names of families, and the families that are refused
keys.py           from the keys of config.json to the parts of an MoEConfig
functions.py      the routing methods and activations that only a few families use
namings.py        what each family calls its tensors
sparse_layers.py  which decoder layers have an MoE layer
dense.py          the family that each dense model is upcycled into
passed_over.py    the warning about routing keys that a family does not read
"""
