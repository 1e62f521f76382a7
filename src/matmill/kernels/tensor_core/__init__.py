"""Strategies for tensor cores."""
