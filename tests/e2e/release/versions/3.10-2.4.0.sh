suite tests/integration/torch/libraries/test_{huggingface,lightning}.py -k 'not distilgpt2'
suite tests/e2e/release/check_old_jax.py tests/e2e/sweep/test_planted.py::test_on_a_ray_cluster
source tests/e2e/release/versions/pytorch.sh
