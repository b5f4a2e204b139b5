"""oneDNN's objects are freed without Python code, inside which Ctrl-C would be lost."""

import sys

import pytest

from cpu_links.onednn import library
from cpu_links.onednn.memory import dense


def test_a_handle_is_freed_once(monkeypatch):
    freed = []
    monkeypatch.setattr(library.load(), "dnnl_memory_desc_destroy", freed.append)
    desc = dense([4])
    pointer = desc._as_parameter_
    del desc
    assert freed == [pointer]


def test_freeing_runs_no_python_code():
    desc, events, previous = dense([4]), [], sys.getprofile()
    sys.setprofile(lambda frame, event, argument: events.append(event))
    del desc
    sys.setprofile(previous)
    assert "call" not in events


@pytest.mark.filterwarnings("error")
def test_a_handle_that_could_not_be_made_frees_nothing():
    with pytest.raises(library.OneDNNError):
        dense([-4])
