"""Making the user's calls pass the hooks."""
