"""Dead and hung processes. docs/crashes.md says how the parts fit.

In the program: `flight` keeps the black box, and `standby` a copy of the process that can run an `experiment`.
In the launcher: `watcher` follows the boxes, and `account` turns what they hold into a finding.
"""
