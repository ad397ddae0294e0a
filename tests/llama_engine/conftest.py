import pytest

from tests.llama_engine.release import Release


@pytest.fixture(scope="session", params=["b9222", pytest.param("1.0", marks=pytest.mark.extended)])
def llama(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOGITSURGERY_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("LOGITSURGERY_MAX_STATES", "16")  # With this no timing decides which steps are screened.
        yield Release(request.param, tmp_path_factory.mktemp("models"))
