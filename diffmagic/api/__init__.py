"""The functions and classes that work without IPython."""
