# No release of Flax can import NNX under this JAX.
suite tests/integration/jax --ignore tests/integration/jax/test_jax_nnx.py -k 'not in_nnx and not no_secret and not pandas'
# This Python closes a generator that has no `try` without running its frame, so that cannot be told from a `break`.
left_out='progress_bar_holds and nested'
source tests/e2e/release/versions/pytorch.sh
