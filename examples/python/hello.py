"""Forms a group.

symmem run -n 2 -- python hello.py
"""

import symmem

group = symmem.Group.from_environment()
print(f"hello from rank {group.rank} of {group.size}")
