"""From the user's source to kernels that the emulator can run, with what their parameters are."""
