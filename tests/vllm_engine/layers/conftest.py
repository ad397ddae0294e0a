import pytest

from tests.vllm_engine.engine import leave_groups


@pytest.fixture(scope="module", autouse=True)
def _no_groups_left():
    yield
    leave_groups()
