suite tests/integration/jax -k 'not pandas'
# The model that the first release stored was saved by a newer Keras, and this one cannot read it.
KERAS_BACKEND=jax suite tests/integration/keras/test_keras_{harmless,loops,origins,policies,replay}.py \
  -k 'not clipped_model_of_the_first_release and not exception_in_any_check'
offline_suite tests/integration/flower/test_command.py
