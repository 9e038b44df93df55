suite tests/integration/jax tests/integration/numpy/test_numpy_{causes,faults}.py -k 'not pandas'
suite tests/integration/tensorflow/test_tf_origins.py
KERAS_BACKEND=jax suite tests/integration/keras/test_keras_{origins,replay}.py
suite tests/integration/torch/libraries/test_{huggingface,lightning}.py -k 'not distilgpt2'
offline_suite tests/integration/rl
offline_suite tests/integration/flower/test_server.py -k 'not exception_in_any_check'
suite tests/e2e/sweep/test_planted.py::test_on_a_ray_cluster
