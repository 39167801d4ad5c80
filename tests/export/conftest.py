import pytest
from support.exports import AWKWARD_NAME, NATIVE, OTHER_PLATFORMS, lookup_model

_OTHERS = [pytest.param(name, marks=pytest.mark.toolchain) for name in OTHER_PLATFORMS]


@pytest.fixture(scope="session", params=["native", *_OTHERS])
def platform(request):
    return OTHER_PLATFORMS.get(request.param, NATIVE)


@pytest.fixture(scope="session")
def pair(platform, tmp_path_factory):
    """Two libraries in one folder. The second has the other sign, and an awkward name."""
    folder = tmp_path_factory.mktemp("pair é")
    models = {"model": lookup_model(), "other": lookup_model(-1, AWKWARD_NAME)}
    return [platform.export(model, folder, name=name) for name, model in models.items()]
