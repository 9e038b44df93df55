"""`firstfault sweep`, which finds a dataset's bad records, and the quarantine that keeps them out of training."""
