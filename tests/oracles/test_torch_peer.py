"""The PyTorch peer of `benchmarks/kernels.py`."""

import kernel_cases


def test_grouped_mm_is_called_rightly():
    product = kernel_cases.Product(num_experts=3, rows=40, n=32, k=64)
    assert 0 < kernel_cases.torch_grouped_mm(product).error < 1e-2
