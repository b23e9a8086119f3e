import importlib
import sys

sys.modules[__name__] = importlib.import_module("benchmarks.accuracy.granite_patched")
