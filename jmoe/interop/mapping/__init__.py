"""Maps a model's stored tensors to the arrays of a `jmoe.MoE`, and back.

A *tensor* is what a checkpoint stores under a name. An *array* is what a layer holds under a *path*
in its state, such as "experts.up". One array may be spread over a tensor for each expert, and one
tensor may hold both gate and up.

find.py              StoredLayer: finds and checks the tensors of one MoE layer
siblings.py          separates two layers that one module holds
slices.py            where an array lies in its tensors, and reading it lazily
lookup.py            looks up the tensors that a slice names
layouts.py           the ways in which tools store a quantized matrix
declared.py          the layouts that a quantization config allows
quantizer_config.py  refuses a quantization config that changes what the weights mean
quantized.py         checks the tensors of a quantized matrix against those layouts
stored_scales.py     finds its scales
matrix_shapes.py     the shapes of quantized matrices that no config gives, such as attention's
packing.py           unpacks and packs codes that are not stored as jmoe holds them
derived.py           arrays that are computed from stored ones, such as a reordered matrix
scale_values.py      refuses scales such as NaN
read.py              from stored tensors to a layer
write.py             from a layer to the tensors that must change
publish.py           from a layer's arrays to the tensors of a new checkpoint
"""
