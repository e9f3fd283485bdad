import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import postgresql
from tests.ward import Ward

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

PEER = Path(__file__).parent / "peers" / "fhir-server"


def lacking(reason):
    (pytest.fail if os.environ.get("WARDWIRE_NO_SKIPS") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def public():
    """The folder that holds data/ and corpus/."""
    if not os.environ.get("WARDWIRE_TEST_DATA"):
        lacking("WARDWIRE_TEST_DATA does not name the folder of public data")
    return Path(os.environ["WARDWIRE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def medplum():
    """The base URL of an independent FHIR server that validates what it is sent."""
    if not (PEER / "node_modules").is_dir():
        lacking("Node is needed for the independent FHIR server")
    command = ["node", "--experimental-websocket", "server.mjs", "0"]
    with subprocess.Popen(command, cwd=PEER, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()
        server.kill()


@pytest.fixture(scope="session")
def postgres():
    if not postgresql.programs():
        lacking("PostgreSQL is not installed")
    with postgresql.cluster(is_durable=False) as cluster:
        yield cluster


def pytest_collection_modifyitems(items):
    """The longest go first, so that one process is not left to finish alone."""
    items.sort(key=lambda it: it.path.stem not in ("test_docs", "test_faults", "test_site_maps", "test_transfer"))


def pytest_generate_tests(metafunc):
    if "database" in metafunc.fixturenames and metafunc.definition.get_closest_marker("both_databases"):
        metafunc.parametrize("database", ["sqlite", "postgresql"], indirect=True)


@pytest.fixture
def database(request):
    """Makes the `database` setting of each new site."""
    return request.getfixturevalue("postgres").new_database if getattr(request, "param", "") == "postgresql" else str


@pytest.fixture
def make_ward(tmp_path, database):
    wards = []

    def make(settings="", **options):
        wards.append(Ward(tmp_path / f"site{len(wards)}", settings, database=database(), **options))
        return wards[-1]

    yield make
    for ward in wards:
        ward.close()


@pytest.fixture
def ward(make_ward):
    with closing(make_ward()) as made:
        yield made
