"""cuDNN 9's descriptor interface, through ctypes. CuPy owns the memory and the streams."""
