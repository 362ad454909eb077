"""In a rolling upgrade, processes of two releases read each other's runs."""

import pytest

from consistency.base import payloads
from consistency.records.runs.spec import FORMAT, RunSpec
from tests.effects.threads import OnWorker
from tests.faults.rig import Rig, beats
from tests.support.cluster import GRAPHS
from tests.support.release import release_env

FIRST_FIELDS = {
    *("input", "update", "goto", "answers", "passes", "end_turn", "edit", "fork", "shape"),
    *("earlier_runs", "requesters", "client", "assistant_id", "config", "context", "webhook"),
    *("interrupt_before", "interrupt_after", "stream_modes", "stream_subgraphs", "is_resumable"),
}


def test_order_stores_its_defaults_and_no_later_field_that_it_does_without():
    assert payloads.load(RunSpec().dump()).keys() == FIRST_FIELDS
    assert payloads.load(RunSpec(repeat_effects=True).dump())["format"] == 2


def test_order_keeps_what_a_later_release_has_stored():
    stored = payloads.load(RunSpec(input=1).dump()) | {"budget": 5, "format": FORMAT + 1}

    order = RunSpec.load(payloads.dump(stored))

    assert (order.input, order.format, payloads.load(order.dump())) == (1, FORMAT + 1, stored)
    assert payloads.load(order.follow_up().dump()) == stored | {
        "input": None,
        "stream_modes": ["values"],
    }


@pytest.fixture(scope="module")
def rig(servers, tmp_path_factory):
    folder = tmp_path_factory.mktemp("side-by-side")
    with Rig(servers, folder, config=GRAPHS / "side_by_side.json", workers=0) as rig:
        rig.old = release_env(folder / "release")
        rig.new_url, rig.old_url = rig.url, rig.start_web(env=rig.old).url
        yield rig


def test_old_and_new_processes_carry_on_each_others_threads(rig):
    def through(url, call, *args):
        rig.http.base_url = url
        return call(*args)

    urls = [rig.old_url, rig.new_url]
    old_worker = rig.start_worker(env=rig.old)
    threads = [(OnWorker(rig, "paused"), url) for url in urls for _ in range(3)]
    for thread, url in threads:
        assert through(url, thread.run) == "success"
    for thread, url in threads[::3]:
        assert through(urls[url == rig.old_url], thread.resume) == "success"

    rig.start_worker()
    rig.stop(old_worker)
    for (thread, _), url in zip(threads[1:3] + threads[4:], urls * 2, strict=True):
        assert through(url, thread.resume) == "success"

    for thread, _ in threads:
        assert [through(url, thread.last.join)["log"] for url in urls] == [["pay-1", "yes"]] * 2
        assert thread.calls() == ["pay"]


def test_run_in_a_later_format_waits_and_one_with_a_further_field_runs(rig):
    rig.http.base_url = rig.new_url
    rig.with_workers(0)
    later, further = OnWorker(rig, "paused").start(), OnWorker(rig, "paused").start()
    for thread, number in ((later, FORMAT + 1), (further, 1)):
        order = payloads.load(thread.last.row().work_order) | {"hint": 1, "format": number}
        rewrite = "UPDATE consistency_run SET work_order = %s, order_format = %s WHERE run_id = %s"
        rig.sql(rewrite, payloads.dump(order), number, thread.last.id)

    rig.with_workers(1)

    assert further.ending() == "success"
    beats(rig, 2)
    assert later.last.status() == "pending"
