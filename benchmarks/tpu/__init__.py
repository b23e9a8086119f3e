"""The TPU kernels.

bundles.py  the script that compares their instructions and memory with megablox's, without a TPU
"""
