"""The script behind `make test-gpu`, on test files of its own."""

import time

import pytest
import run_on_gpu

TESTS = {
    "passed": "def test_it(): assert 1 + 1 == 2",
    "FAILED": "import os\ndef test_it(): os.abort()",
    "stopped early": "import time\ndef test_it(): time.sleep(600)",
}


@pytest.mark.slow
@pytest.mark.parametrize("outcome", TESTS)
def test_each_outcome_is_told(outcome, tmp_path, capsys):
    file = tmp_path / "test_gpu_toy.py"
    file.write_text(TESTS[outcome])
    end = time.monotonic() + (1 if outcome == "stopped early" else 300)
    assert run_on_gpu.run(file, end, arguments=[]).startswith(outcome)
    assert outcome != "passed" or "test_it PASSED" in capsys.readouterr().out


def test_the_files_to_run_first_exist():
    assert all(file.exists() for file in run_on_gpu.files())
