"""Which kernel takes which step. Only this package imports `cpu_links` and `gpu_links`."""
