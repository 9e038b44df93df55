suite tests/integration/torch/libraries/test_{huggingface,lightning}.py -k 'not distilgpt2'
suite tests/e2e/release/check_old_jax.py tests/e2e/sweep/test_planted.py::test_on_a_ray_cluster
# Python 3.10 has no columns by which to find NumPy's operands. NumPy 1.24 cannot unpickle the arrays of NumPy 2.
# PyTorch 2.4 cannot turn its compiler off for a replay.
left_out='operands_can_be_read or gives_real_values or first_release_that_holds_our_objects or our_own_objects_and_hooks'
source tests/e2e/release/versions/pytorch.sh
