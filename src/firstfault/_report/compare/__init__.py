"""Lines up two runs or shared reports, and orders what differs. docs/compare.md says what comes first, and why."""
