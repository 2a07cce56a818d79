import pytest

from flows.settings import profile
from simcore.ddc.center import Center
from simcore.ddc.profile import Profile


@pytest.fixture(scope="session")
def torus():
    return Center(Profile(**profile("edge-torus")))


@pytest.fixture(scope="session")
def make_center():
    """A factory for a center with one service of one 10 ms step. By default, two pools share one link."""

    def build_center(work=(), service=(), network=(), size=8, **overrides):
        watts = {"busy": 10, "idle": 4, "asleep": 1}
        default_network = {"switches": {"c": "cpu", "m": "ram"}, "links": [["c", "m"]], "gbps": 8, "packet_s": 1e-6}
        default_service = {"chain": ["work"], "limit_s": 0.05, "standard_per_s": 10, "standard_packets_per_s": 1e5}
        profile = Profile(
            network=default_network | dict(network),
            pool_types={
                "cpu": {"kind": "compute", "size": size, "ghz": 1, "watts": watts},
                "ram": {"kind": "memory", "size": size + 1, "watts": {"busy": 3, "idle": 2, "asleep": 0}},
            },
            micro_services={"work": {"clocks": 1e7, **dict(work)}},
            services={"only": default_service | dict(service)},
            **overrides,
        )
        return Center(profile)

    return build_center
