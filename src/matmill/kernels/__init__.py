"""The tuned GPU kernels, their costs, and the headers that every kernel shares."""
