import pytest

from cluster_harness import Network


@pytest.fixture
def pair():
    with Network(hosts=2) as network:
        yield network


@pytest.fixture
def quartet():
    with Network(hosts=4) as network:
        yield network
