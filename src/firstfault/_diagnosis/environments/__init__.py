"""Reinforcement learning's environments, whatever library steps them.

A bad observation or reward is no fault yet: a wrapper or the policy may mend it. The `EnvMonitor` notes the first in
each feature as a `BadEnvValue`, and `explain` turns to those when a bad input has been shown to reach a symptom.
"""
