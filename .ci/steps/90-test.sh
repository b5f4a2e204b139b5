make test
.venv/bin/python -m pytest -q -n 2 --dist worksteal -m slow
