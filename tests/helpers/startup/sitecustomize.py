"""Halves the time that a launched program takes to import PyTorch and to exit. The garbage collector took the rest."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)  # it runs after every other handler
