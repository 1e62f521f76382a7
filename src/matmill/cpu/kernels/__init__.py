"""The kernels. Only `compiler` imports these modules, and only on a cache miss."""
