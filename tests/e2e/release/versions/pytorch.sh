# The tests that depend on the interpreter's frames and bytecode, or on PyTorch's insides.
suite tests/integration/torch/test_{harmless,hidden_origins,loops,method_tables,origins,policies,samples,silent,trap}.py \
  tests/integration/torch/{libraries/test_compile,capsule/test_replay,federation/test_torch_federations}.py \
  tests/integration/torch/device/test_{failures,late,outputs,processes,waiting}.py \
  tests/integration/numpy/test_numpy_{causes,faults}.py tests/e2e/crashes/test_loaders.py tests/e2e/run/test_{boot,watch}.py \
  tests/unit/base -k "not copy_that_left${left_out:+ and not ($left_out)}" # that copy is made only if there is time
