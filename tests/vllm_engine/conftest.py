import pytest

pytest.register_assert_rewrite("tests.vllm_engine.oracle", "tests.vllm_engine.engine")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.vllm_engine.zoo import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="module", params=["pruned", "rescued"])
def kind(request):
    return request.param
