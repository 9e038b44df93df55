"""The report that may leave the data's owner, and runs that keep nothing else. docs/sharing.md says what is in it."""
