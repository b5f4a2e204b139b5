# PyTorch is optional: tests that convert from it or compare with it skip where it is missing.
# Its own samples of each op, which we convert, need expecttest.
.venv/bin/python -m pip install --quiet torch==2.13.0 expecttest
