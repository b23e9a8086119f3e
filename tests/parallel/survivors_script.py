"""One of three processes that put `Survivors` through slow steps, faults and a death."""

import argparse
import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from launch import add_host_options, join

from jmoe.parallel import ExpertParallel, Survivors
from jmoe.sharding.migration import check_hosts_agree

parser = argparse.ArgumentParser()
add_host_options(parser)
options = parser.parse_args()
jax.config.update("jax_enable_recoverability", True)
join(options, heartbeat_timeout_seconds=10)
me, survivors, calls = options.process_id, Survivors(), []


def step(devices, actions):
    """Does this process's action, unless the step is being repeated after a death."""
    calls.append(len(devices))
    if len(devices) == 3:
        actions.get(me, lambda: None)()
    return jnp.array(len(devices))


def hang():
    threading.Event().wait()


# A step that outlasts several meetings on one process runs once.
assert survivors.run(step, {1: lambda: time.sleep(2.5)}) == 3
assert calls == [3]

# Every process raises, and can then go on, since no step was left running.
with pytest.raises(ZeroDivisionError if me == 1 else RuntimeError, match="by zero"):
    survivors.run(step, {1: lambda: 1 / 0})

# Different placements would give the next step's collectives different counts.
parallel = ExpertParallel(jax.make_mesh((3,), ("expert",)))
check_hosts_agree(parallel, np.arange(6))
with pytest.raises(ValueError, match="different placements"):
    check_hosts_agree(parallel, np.roll(np.arange(6), me // 2))

# Process 0 finishes its first attempt and process 1 never does. Both must repeat it.
calls.clear()
assert survivors.run(step, actions={1: hang, 2: lambda: os.kill(os.getpid(), signal.SIGKILL)}) == 2
assert calls == [3, 2]
assert [device.process_index for device in survivors.devices] == [0, 1]

with pytest.raises(TimeoutError, match=r"still running on \[.*1\]"):
    Survivors(timeout=0.5).run(lambda _: me == 1 and hang())
with pytest.raises(RuntimeError, match="left running"):
    survivors.run(step, {})

time.sleep(me)  # The coordinator is ready to exit first, and must wait for the other.
survivors.exit(40 + me)
