"""Has XLA use its simpler code generator, which saves a third of the time: the tests mostly compile."""

import os

os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
