import logging

import pytest

from tests.vllm_engine import IS_OLD

pytest.register_assert_rewrite("tests.vllm_engine.oracle", "tests.vllm_engine.engine")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    from tests.vllm_engine.zoo import Zoo

    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="module", params=["pruned", "rescued"])
def kind(request):
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """On 0.32, CI runs only the tests that ask for it."""
    for item in items:
        if IS_OLD and not item.get_closest_marker("also_on_0_32"):
            item.add_marker(pytest.mark.extended)


@pytest.fixture
def lines(caplog):
    """Returns the distinct lines that logitsurgery has logged in this process."""
    logger = logging.getLogger("logitsurgery")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "logitsurgery"):
        yield lambda: list(dict.fromkeys(record.getMessage() for record in caplog.records if _is_ours(record)))
    logger.removeHandler(caplog.handler)


def _is_ours(record):
    """The totals are left out, since a thread logs them by the clock."""
    return record.name == "logitsurgery" and record.threadName != "logitsurgery"
