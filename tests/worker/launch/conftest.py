import pytest

from tests.worker.launch.rig import Site


@pytest.fixture
def site(tmp_path):
    yield (site := Site(tmp_path))
    site.close()
