import os
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backends", default="xla,triton-interpret,mosaic-interpret", help="what the `backend` fixture runs through"
    )


def pytest_configure(config):
    if not {"triton", "mosaic"} & set(config.getoption("backends").split(",")):
        os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count=8 {os.environ.get('XLA_FLAGS', '')}"
    for name in "JAXATTN_BACKEND", "JAXATTN_CHECK":
        os.environ.pop(name, None)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = metafunc.config.getoption("backends").split(",")
        marked = [pytest.param(name, marks=[pytest.mark.mosaic] * (name == "mosaic-interpret")) for name in names]
        metafunc.parametrize("backend", marked)


@pytest.fixture(scope="session", autouse=True)
def _without_this_users_tuning(tmp_path_factory):
    from jaxattn.backends import verdicts

    with mock.patch.object(verdicts, "folder", return_value=tmp_path_factory.mktemp("tuning")):
        yield


@pytest.fixture(scope="module", autouse=True)
def _free_compiled_programs():
    """Each compiled program holds memory mappings, of which a process has only so many."""
    yield
    import jax

    jax.clear_caches()


@pytest.fixture
def compilations():
    """A list that grows by one with each program that XLA compiles."""
    import jax

    seen = []

    def listen(event, seconds, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
