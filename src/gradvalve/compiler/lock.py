"""The one lock that is held while the compiler is loaded or used, and across `fork`.

A forked child lacks the parent's other threads. If one of them was importing the back end, or was
inside LLVM, the child would wait for its lock for ever. So `fork` waits for this one first.
"""

import os
import threading

COMPILING = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=COMPILING.acquire,
        after_in_parent=COMPILING.release,
        after_in_child=COMPILING.release,
    )
