"""Explains dead and hung processes.

In the program, `_base.crash_log` keeps the crash log, and `snapshot` a copy of the process that runs an `experiment`.
In the launcher, `watcher` polls the logs, `policy` decides, and `explanation` turns the evidence into a finding.
"""
