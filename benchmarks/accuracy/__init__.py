"""Measures what low precision costs in accuracy. Run each file with `python -m`.

recipes.py          each recipe's error on real layers of IBM's Granite model
granite_patched.py  the whole Granite model's loss under each recipe, and its speed when patched
granite_inputs.py   captures the inputs that Granite's layers see on real text
training.py         the example model's loss under each recipe and each way of balancing
"""
