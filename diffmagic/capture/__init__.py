"""Getting a user's code and variables onto the tape, and putting everything back afterwards."""
