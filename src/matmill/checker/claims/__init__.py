"""Checks a kernel or a function that claims to multiply, by calling it at sizes of our choosing."""
