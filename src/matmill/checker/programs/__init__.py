"""Runs the user's host code in a process of its own, on a stand-in for the CUDA runtime."""

from matmill.checker.programs import cublas, cudart, cudart_memory

__all__ = ["cublas", "cudart", "cudart_memory"]  # Importing them fills the table of calls.
