"""Explains dead and hung processes.

In the program, `_base.crash_log` keeps the crash log, and `snapshot` a copy of the process that runs an `experiment`.
In the launcher, `watcher` polls the logs, three policies decide, and `explanation` words the finding.
On another host, or in another PID namespace, a `remote_monitor` does the same, and the launcher reaches it by `remote`.
"""
