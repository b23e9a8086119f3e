"""Prints each recipe's error and size on real Granite layers, as a Markdown table.

    python -m benchmarks.accuracy.recipes

A layer's cell gives two errors in percent: that of the median token, and that of the whole output.
"""

import jax.numpy as jnp

import jmoe
from benchmarks.accuracy.granite_inputs import MODEL, capture

LAYERS = [0, 12, 23]


def main() -> None:
    reports = []
    for index, (_, x) in capture(LAYERS).items():
        layer = jmoe.interop.load_moe(MODEL, layer=index)
        reports.append(jmoe.quantization_report(layer, x))
    size = 3 * layer.experts.up.size * jnp.dtype(jnp.bfloat16).itemsize

    columns = [f"Layer {i}" for i in LAYERS] + ["Clipped", "Flushed", "Bytes", "Of bfloat16"]
    print(f"| Recipe | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, first in reports[0].items():
        rows = [report[name] for report in reports]
        cells = [f"{100 * r.median_token_error:.1f} / {100 * r.relative_l2:.1f}" for r in rows]
        cells += [f"{max(r.clipped for r in rows):.2%}", f"{max(r.flushed for r in rows):.2%}"]
        cells += [f"{first.weight_bytes:,}", f"{first.weight_bytes / size:.1%}"]
        print(f"| `{name}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
