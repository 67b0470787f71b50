"""Swapping what a run can reach for traced values, and putting it back."""
