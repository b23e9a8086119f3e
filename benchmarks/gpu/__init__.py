"""The layer on NVIDIA GPUs.

Two scripts read the compiler's output, and need no GPU:

traffic.py       a layer's launches, and its bytes outside the expert GEMMs
memory.py        a training step's temporary memory

`python -m benchmarks.gpu` needs one. It has four stages:

checks.py        check: the doctor, the self-check, the backend suite, and layers on awkward loads
benchmark.py     benchmark: jmoe beside the contenders in peers/
tuner.py         tune: the kernels' choices
tables.py        record: the Markdown tables of a record

The rest is what those share:

case.py          the cases, by name
steps.py         a case's layer, and its forward and training step
hlo.py           the rules that count launches and bytes
inputs.py        the weights and tokens that every contender gets
programs.py      compiling, checking and timing a layer in JAX
kernel_times.py  each kernel's time, from a profile
results.py       timing a call, and judging errors
jobs.py          running jobs in processes, within a deadline
record.py        the JSON file of all results
machine.py       the processes' environment, and the description of the machine
"""
