make test
.venv/bin/python -m pytest -q -m slow
