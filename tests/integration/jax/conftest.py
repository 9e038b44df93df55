"""Has XLA use its simpler code generator, which saves a third of the time: the tests mostly compile."""

import os

from installed import is_before

if is_before("jax", 0, 11):  # later ones do not have it
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
