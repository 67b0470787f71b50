"""From a call to its rule, to finite differences, or to an escape."""
