from langgraph.checkpoint.conformance import checkpointer_test, validate

from consistency.storage.checkpoints.saver import FencedSaver
from tests.support.holds import HoldsOnDemand


async def test_saver_passes_the_whole_conformance_suite(database):
    @checkpointer_test(name="FencedSaver")
    async def saver():
        yield FencedSaver(HoldsOnDemand())

    results = (await validate(saver)).results.values()

    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_skipped for result in results) == 0
    assert sum(result.tests_passed for result in results) == 81
