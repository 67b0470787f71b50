"""One traced run of a cell, and what is built directly on that."""
