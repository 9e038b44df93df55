# The tests that depend on the interpreter's frames and bytecode, or on PyTorch's insides.
suite tests/integration/torch/test_{batch_errors,harmless,hidden_origins,loops,method_tables,origins,policies,samples,silent,trap}.py \
  tests/integration/torch/{libraries/test_compile,capsule/test_replay{,_exceptions},federation/test_torch_federations}.py \
  tests/integration/torch/device/test_{failures,late,on_cpu,outputs,processes,waiting}.py \
  tests/integration/numpy/test_numpy_{causes,faults}.py tests/e2e/crashes/test_loaders.py tests/e2e/run/test_{boot,watch}.py \
  tests/unit/base -k "${left_out:+not ($left_out)}"
