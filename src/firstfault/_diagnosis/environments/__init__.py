"""Finds the environment behind a bad input in reinforcement learning, whatever library steps it.

A bad observation or reward is no fault yet: a wrapper or the policy may replace it. The `EnvMonitor` notes the first in
each feature as a `BadEnvValue`, and `explain` turns to those when a bad input has been shown to reach a symptom.
"""
