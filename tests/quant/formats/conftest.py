import pytest

from tests.quant.formats.packers import save_as
from tests.tiny import save_tiny_model


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A model and its folder. Its widths are whole tiles of QServe's, but not multiples of 64."""
    folder = tmp_path_factory.mktemp("source")
    return save_tiny_model(folder, family="qwen2", intermediate_size=288), folder


@pytest.fixture
def saved_as(source, tmp_path):
    """Saves the source in `tmp_path` in a format, and returns it with its dequantized weights."""
    return lambda name, **options: save_as(name, *source, tmp_path, **options)
