"""Makes Pallas's interpreters faster, without changing what they compute or check.

They make an `io_callback` for each access to memory, and JAX puts every argument of every callback
on a device, from which the interpreter reads it straight back. That takes two fifths of their time.
Here the arguments stay on the host. Tests that start a new process keep JAX's own way.
"""

import functools

import jax
import numpy as np
from jax._src import callback as private


def install():
    assert callable(private.io_callback_impl)
    private.io_callback_impl = _call


def _call(*arguments, callback, **_):
    return [np.asarray(x) for x in callback(*map(_keep, arguments))]


def _keep(x):
    """Copies an argument out of XLA's buffer. The GPU interpreter's indices must be JAX arrays."""
    return _index(x.item(), x.dtype) if x.shape == () and x.dtype.kind == "i" else np.array(x)


@functools.cache
def _index(value, dtype):
    return jax.device_put(np.array(value, dtype))
