from pathlib import Path

import pytest

from benchmarks.graphs import noise
from tests.support.cluster import Cluster

CONFIG = Path(__file__).parents[2] / "benchmarks" / "langgraph.json"
SIZE = """
SELECT sum(pg_total_relation_size(oid))::bigint AS bytes FROM pg_class
WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace
"""


@pytest.mark.soak
def test_chat_of_200_turns_takes_at_most_3_mb_in_all_tables(servers, tmp_path):
    sizes = {}
    with Cluster(servers, tmp_path, CONFIG) as cluster:
        for graph in ("chat", "chat_delta", "chat_transcript"):
            ((before,),) = cluster.sql(SIZE)
            thread = cluster.new_thread()
            for turn in range(200):
                message = {"role": "user", "content": noise(f"{turn}"), "id": f"{turn}"}
                run = cluster.sdk.runs.create(thread, graph, input={"messages": [message]})
            messages = cluster.sdk.runs.join(thread, run["run_id"])["messages"]
            assert [each["content"] for each in messages[::2]] == [
                noise(f"{n}") for n in range(200)
            ]
            assert len(messages) == 400
            sizes[graph] = cluster.sql(SIZE)[0].bytes - before

    print(sizes)
    assert max(sizes.values()) <= 3_000_000, sizes
