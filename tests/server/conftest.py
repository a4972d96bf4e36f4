import os

import openai
import pytest

from benchmarks.serve_clients import ServerProcess
from tests.server.rig import PLAIN_RECIPE, Rig
from tests.tiny_vision import save_tiny_vision


@pytest.fixture(scope="session")
def plain_recipe(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipes") / "plain.toml"
    path.write_text(PLAIN_RECIPE)
    return path


@pytest.fixture(scope="session")
def tiny_vision_model(tmp_path_factory):
    save_tiny_vision(folder := tmp_path_factory.mktemp("tiny-smolvlm"))
    return folder


@pytest.fixture(scope="package")
def served(tiny_model, plain_recipe):
    """A real `recaption serve` process, with the default limits."""
    flags = (
        "--model",
        tiny_model,
        "--served-model-name",
        "org/tiny",
        "--recipe",
        plain_recipe,
        "--threads",
        1,
    )
    environment = {name: value for name, value in os.environ.items() if name != "RECAPTION_API_KEY"}
    with ServerProcess(*flags, "--max-attempts", 2, env=environment) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="package")
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture
def rig(tiny_model, plain_recipe):
    """Call it with settings, for a server in this process whose engine steps only when the test says so."""
    rigs = []

    def start(**options):
        rigs.append(Rig(options.pop("model", tiny_model), plain_recipe, **options))
        return rigs[-1]

    yield start
    for each in rigs:
        each.close()
