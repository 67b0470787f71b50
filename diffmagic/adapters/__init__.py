"""One adapter for each foreign type that can hold traced values."""
