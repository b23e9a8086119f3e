"""What jmoe is timed beside. Each layer gets the weights and tokens of `inputs.py`.

ceilings.py      a copy and dense matmuls
ragged_dot.py    sort, gather and JAX's `ragged_dot_mgpu`
pytorch.py       checks and times a layer in PyTorch
torch_layers.py  transformers' block, Liger's layer, and the float32 layer that they must match
fp8_layer.py     a layer around DeepGEMM
"""

from jmoe.reference.tolerances import Tolerance

# A peer may round its logits and its sums to bfloat16, so jmoe's own bounds would be too tight.
PEER_BOUNDS = Tolerance(output=2e-2, gradient=5e-2)
