"""Each approved action is done once or listed, and nothing else is sent."""

import contextlib
import json
import os
import time

import psutil
import pytest

from tests.generators.orders.designs import DESIGNS
from tests.generators.orders.office import Office
from tests.generators.orders.provider import FOLDER
from tests.support.cluster import Cluster


def play(servers, folder, seeds):
    config = folder / "langgraph.json"
    graphs = {each.name: f"tests.generators.orders.graphs:{each.name}" for each in DESIGNS}
    config.write_text(json.dumps({"dependencies": ["."], "graphs": graphs}))
    with (
        Cluster(servers, folder, config, env={FOLDER: str(folder)}) as cluster,
        contextlib.closing(Office(cluster)) as office,
    ):
        started_at = time.monotonic()
        office.play(seeds)
        seconds = time.monotonic() - started_at
        used = sum(sum(psutil.Process(each.pid).cpu_times()[:2]) for each in cluster.processes)
    print(f"measured: {len(seeds)} seeds: {seconds:.0f} s, {used:.0f} s of web and worker CPU")
    print(f"covered: {dict(sorted(office.covered.items()))}")
    assert not office.failures, "\n\n".join(office.failures)


def test_a_few_seeds(servers, tmp_path):
    play(servers, tmp_path, range(40))


@pytest.mark.soak
@pytest.mark.timeout(0)
def test_many_seeds(servers, tmp_path):
    first = int(os.environ.get("ORDER_FIRST_SEED", 0))
    play(servers, tmp_path, range(first, first + int(os.environ.get("ORDER_SEEDS", 2000))))
