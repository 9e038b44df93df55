# No release of Flax can import NNX under this JAX.
suite tests/integration/jax --ignore tests/integration/jax/test_jax_nnx.py -k 'not in_nnx and not no_secret and not pandas'
source tests/e2e/release/versions/pytorch.sh
