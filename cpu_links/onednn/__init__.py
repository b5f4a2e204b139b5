"""oneDNN's C API through ctypes. Importing this loads nothing; `library.load()` does."""
