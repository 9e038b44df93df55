suite tests/integration/tensorflow/test_tf_{origins,harmless,silent,unusual}.py
KERAS_BACKEND=tensorflow suite tests/integration/keras/test_keras_{origins,policies,loops}.py
# The model that the first release stored was saved by a newer Keras, and this one cannot read it.
KERAS_BACKEND=torch suite tests/integration/keras/test_keras_{auto,federations,loops,origins,policies,replay,silent}.py \
  -k 'not clipped_model_of_the_first_release and not compiled_the_other_way'
offline_suite tests/integration/rl
# This Flower has no local SuperLink.
offline_suite tests/integration/flower/test_{server,example,clients,command}.py -k 'not superlink_that_is_already_running'
