"""Allocate, rendezvous, write to a peer, and all-reduce.

symmem run -n 2 -- python first.py
"""

import numpy as np
import symmem

group = symmem.Group.from_environment()
after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size

buffer = group.allocate(1024, "float32")
values = np.asarray(buffer)  # The same memory.
values[:] = 1
window = group.rendezvous(buffer)

np.asarray(window.peer(after))[0] = 42
window.signal(after)
window.wait(before)

symmem.all_reduce(group, values)
print(f"rank {group.rank} has {values[0]:g} and {values[1]:g}")
