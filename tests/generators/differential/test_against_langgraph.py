"""Random graphs and commands give the same on Interlock as on plain LangGraph.

One seed alone: `DIFFERENTIAL_FIRST=17 DIFFERENTIAL_SEEDS=1 pytest -m soak` and this file.
"""

import asyncio
import os
import traceback
from collections import Counter

import pytest

from tests.generators.differential.comparing import play
from tests.generators.differential.features import FEATURES
from tests.support.cluster import GRAPHS, Cluster

AT_ONCE = 8
MOST_FAILURES = 5
# With fewer, chance may leave a rare feature out.
SEEDS_FOR_EVERY_FEATURE = 1000


@pytest.fixture(scope="module")
def cluster(servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("differential")
    with Cluster(servers, folder, GRAPHS / "generated.json") as started:
        yield started


async def play_all(cluster, seeds):
    """Return in how many seeds each feature was exercised."""
    counts, failures, waiting = Counter(), [], iter(seeds)

    async def keep_playing(sdk):
        for seed in waiting:
            try:
                counts.update(await play(sdk, cluster.folder, seed))
            except Exception as error:
                failures.append("".join(traceback.format_exception(error)))
            if len(failures) >= MOST_FAILURES:
                return

    async with cluster.async_sdk() as sdk:
        await asyncio.gather(*(keep_playing(sdk) for _ in range(AT_ONCE)))
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return counts


async def test_a_few_seeds(cluster):
    counts = await play_all(cluster, range(20))
    assert len(counts) > len(FEATURES) * 2 / 3


@pytest.mark.soak
@pytest.mark.timeout(0)  # Each seed has a limit of its own.
async def test_many_seeds(cluster):
    first = int(os.environ.get("DIFFERENTIAL_FIRST", 0))
    seeds = range(first, first + int(os.environ.get("DIFFERENTIAL_SEEDS", 2000)))
    counts = await play_all(cluster, seeds)
    for feature in sorted(FEATURES):
        print(f"{counts[feature]:6} {feature}")
    if len(seeds) >= SEEDS_FOR_EVERY_FEATURE:
        # Few seeds get as far as a node that spoils its own state.
        assert counts.keys() | {"repair"} == FEATURES
