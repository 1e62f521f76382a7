"""Strategies for the CPU."""
