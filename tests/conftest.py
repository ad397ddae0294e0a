"""Fixtures for the tests in this folder. The engines' and the GPU's folders use only `tiny`."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import tiny

try:
    from hypothesis import HealthCheck, settings
except ImportError:  # the engines' and the GPU's environments have no use for it
    pass
else:
    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        max_examples=40,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

SHARED = Path(os.environ.get("LOGITSURGERY_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(scope="session", autouse=True)
def own_notes(tmp_path_factory):
    """The tests leave no private notes in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """`saved(family, **options)`: a tiny checkpoint that tests share, and must not change."""
    made = {}

    def get(family="llama", **options):
        key = (family, str(options))
        if key not in made:
            made[key] = tiny.save(tmp_path_factory.mktemp(family) / "model", family, **options)
        return made[key]

    return get


@pytest.fixture(scope="session")
def keepset(tmp_path_factory):
    return tiny.write_keepset(tmp_path_factory.mktemp("keepset") / "keepset.json", tiny.keep_ids(512))


@pytest.fixture(scope="session")
def vocabulary(saved):
    from logitsurgery.surgery.checkpoint.folder import open_checkpoint
    from logitsurgery.surgery.checkpoint.vocabulary import load_vocabulary

    return load_vocabulary(open_checkpoint(saved()))


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")

    def write(name, sentences):
        return tiny.write_jsonl(folder / f"{name}.jsonl", [{"text": text} for text in sentences])

    return SimpleNamespace(
        seen=write("seen", tiny.sentences(600, 1)),
        unseen=write("unseen", tiny.sentences(40, 2)),
        russian=write("russian", tiny.sentences(40, 3, "russian")),
    )


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A tiny model that has learnt both made-up languages, so that its predictions depend on the text."""
    from tests import trained_model

    return trained_model.save(tmp_path_factory.mktemp("trained") / "model")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command line in `tmp_path`, and checks its exit code. With --json it returns the object."""
    from typer.testing import CliRunner

    from logitsurgery.cli import app

    monkeypatch.chdir(tmp_path)

    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    def run(*arguments, code=0, stdin=None):
        result = CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout, parse_constant=refuse) if "--json" in arguments else result

    return run


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the public corpora and configs are not here; LOGITSURGERY_TEST_DATA names their folder")
    return SHARED
