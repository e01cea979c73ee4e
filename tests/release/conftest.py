import pytest

from tests.release.record import releases


@pytest.fixture(params=releases(), ids=lambda folder: folder.name)
def release(request):
    """The folder of one release's pins."""
    return request.param
