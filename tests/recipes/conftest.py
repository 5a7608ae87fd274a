import pytest

from training import trainer


@pytest.fixture
def once(model_folder, tmp_path, monkeypatch):
    return trainer(model_folder, tmp_path, monkeypatch)
