"""The files of a checkpoint. Nothing here knows what an MoE layer is.

checkpoint.py   a model's config, index and shards
locations.py    where its files are: in a folder, or in one commit on the Hugging Face Hub
side_files.py   which other files belong to a model, such as the tokenizer's
hf_config.py    config.json, whichever aliases its keys use
json_text.py    parsing JSON within limits
safetensors.py  one memory-mapped safetensors file
writer.py       writing shards, and a copy of a checkpoint
staging.py      putting new files in a folder all at once
"""
