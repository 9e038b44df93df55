"""A TensorFlow program under `firstfault run`."""

import support

FEDERATION = """
    import numpy as np
    import tensorflow as tf

    w = tf.Variable([0.5, 0.5], name="w")


    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.math.log(x * w) ** 2)
        w.assign_sub(0.01 * tape.gradient(loss, w))


    shards = 1 + np.random.default_rng(0).random((4, 3, 8, 2), np.float32)
    shards[1, 2, 5] = -1
    shared = w.numpy()
    for round_num in range(4):
        updates = []
        for client_id in range(3):
            w.assign(shared)
            step(shards[round_num, client_id])
            updates.append(w.numpy())
        shared = np.mean(updates, axis=0)
        np.save("shared.npy", shared)
"""


def test_an_unmodified_program_is_stopped_with_its_round_and_client(tmp_path):
    result = support.run(FEDERATION, cwd=tmp_path)
    fault = result.fault
    assert (result.status, fault["step"], fault["op"], fault["round"], fault["client"]) == (3, 5, "log", 1, "2")
    assert fault["location"]["line"] == support.line_of(FEDERATION, "tf.math.log")
    assert fault["sample_test"].startswith("row 5 of the batch")
    assert "Traceback" not in result.stderr
