from collections import defaultdict

import pytest

from potstill.locations import fetching
from tests.locations.servers import s3_server, web_server


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(fetching, "_PAUSES", (0.001, 0.001, 0.001))
    monkeypatch.setattr(fetching, "_HEALTH", defaultdict(fetching._Health))


@pytest.fixture
def web(tmp_path):
    (tmp_path / "web").mkdir()
    with web_server(tmp_path / "web") as server:
        yield server


@pytest.fixture(scope="package")
def s3():
    with s3_server() as driver:
        driver.mkdir("bucket")
        yield driver
