"""What a product should be, and what was computed instead."""
