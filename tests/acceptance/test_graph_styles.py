"""Stock graphs of every style run unchanged, and give what they give in plain LangGraph."""

import pytest


@pytest.mark.parametrize(
    ("graph", "given", "expected"),
    [
        ("arithmetic", {"n": 1}, {"n": 4}),
        ("builder", {"n": 1}, {"n": 2}),
        ("factory", {"n": 1}, {"n": 2}),
        ("nested", {"n": 1}, {"n": 6}),
        ("functional", 1, 6),
        ("functional", 0, 2),
        ("with_output", {"n": 1}, {"total": 2}),
    ],
)
def test_graph_gives_its_result_by_wait_and_by_stream(basics, graph, given, expected):
    assert basics.sdk.runs.wait(basics.new_thread(), graph, input=given) == expected

    parts = list(basics.sdk.runs.stream(basics.new_thread(), graph, input=given))
    assert [part.data for part in parts if part.event == "values"][-1] == expected


def test_functional_graph_remembers_its_previous_turn(basics):
    thread = basics.new_thread()
    assert [basics.sdk.runs.wait(thread, "functional", input=1) for _ in range(2)] == [6, 12]


def test_functional_task_before_a_question_does_not_run_again(basics):
    thread = basics.new_thread()
    (asked,) = basics.sdk.runs.wait(thread, "functional_question", input=7)["__interrupt__"]

    result = basics.sdk.runs.wait(thread, "functional_question", command={"resume": "yes"})

    assert result == {"before": asked["value"], "answer": "yes"}


def test_factory_builds_the_same_graph_for_reading_as_for_the_run(basics):
    thread = basics.new_thread()
    config = {"configurable": {"node": "special"}}
    basics.sdk.runs.wait(thread, "factory", input={"n": 1}, config=config)

    history = basics.sdk.threads.get_history(thread)

    assert [state["next"] for state in history] == [[], ["special"], ["__start__"]]


def test_config_and_context_reach_nodes_but_not_checkpoints(basics):
    thread = basics.new_thread()
    config = {"configurable": {"token": "sk-very-secret"}}

    result = basics.sdk.runs.wait(
        thread, "settings", input={}, config=config, context={"region": "eu"}
    )

    assert result == {"seen": ["sk", "eu"]}
    assert "very-secret" not in basics.http.post(f"/threads/{thread}/history").text
    leaks = "SELECT 1 FROM consistency_checkpoint WHERE position('very-secret' IN data) > 0"
    assert not basics.sql(leaks)


def test_checkpoints_and_writes_name_their_run_and_shape(basics):
    thread = basics.new_thread()
    run = basics.sdk.runs.create(thread, "nested", input={"n": 1})
    basics.sdk.runs.join(thread, run["run_id"])

    for table in ("checkpoint", "pendingwrite"):
        rows = basics.sql(
            f"""SELECT DISTINCT run_id, shape.graph_id FROM consistency_{table} AS step
            JOIN consistency_thread AS thread ON thread.id = step.thread_id
            LEFT JOIN consistency_graphshape AS shape ON shape.id = step.shape_id
            WHERE thread.thread_id = %s""",
            thread,
        )
        assert rows == [(run["run_id"], "nested")]
