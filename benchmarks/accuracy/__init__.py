"""What low precision costs. Each file is a script.

recipes.py          each recipe's error on real layers of IBM's Granite model
granite_patched.py  the whole Granite model's loss under each recipe
granite_inputs.py   the inputs that Granite's layers see on real text
training.py         the example model's loss under each recipe and each way of balancing
"""
