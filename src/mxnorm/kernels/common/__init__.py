"""Device functions that several kernels share, and the config and host-side addressing that they need."""
