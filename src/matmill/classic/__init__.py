"""The textbook ways to multiply, tuned for reading. Each is loaded when it is first named."""
