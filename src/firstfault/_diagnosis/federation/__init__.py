"""A federation's rounds, whatever framework runs them: the ledger, the server's judgement, and the joined report."""
