# The tests of debug.log_to_tensorboard skip where TensorBoard is missing.
.venv/bin/python -m pip install --quiet --editable ".[tensorboard]"
