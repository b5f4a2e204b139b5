import pytest

from hetu_bn.backends import registry


@pytest.fixture(autouse=True)
def forget_registered_backends(monkeypatch):
    monkeypatch.setattr(registry, "_loaded", dict(registry._loaded))
