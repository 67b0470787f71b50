"""Following installed Python code, from the call at which a traced value enters it."""
