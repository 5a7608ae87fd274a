import pytest

from helpers import ROOT


@pytest.fixture(scope="module", autouse=True)
def surroundings(tmp_path_factory):
    """Other processes find the tests' helpers, and write nothing to the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
        patch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield
