"""LoRA adapters as PEFT, Hugging Face's library for them, lays them out. PEFT is never imported.

- `factors.py`: from PEFT's factors of a tensor to a layer's, and back.
- `folder.py`: which tensor each factor in an adapter's files belongs to.
- `attach.py`: giving a loaded layer its adapter.
- `save.py`: `save_adapter`.
"""
