import pytest
from langgraph.pregel.remote import RemoteGraph
from langgraph_sdk.errors import NotFoundError, UnprocessableEntityError


def test_remote_graph_draws_the_graph_to_the_depth_asked(me):
    remote = RemoteGraph("nested", sync_client=me)

    assert set(remote.get_graph().nodes) == {"__start__", "outer", "__end__"}
    assert "outer:inner" in remote.get_graph(xray=1).nodes
    assert remote.get_graph(xray=True).edges[0].target == "outer:inner:show"
    with pytest.raises(UnprocessableEntityError, match="xray"):
        me.assistants.get_graph("nested", xray=-1)


def test_schemas_describe_state_and_context(me):
    schemas = me.assistants.get_schemas("echo")

    for part in ("input", "output", "state"):
        assert set(schemas[f"{part}_schema"]["properties"]) == {"text", "seen"}
    assert set(schemas["context_schema"]["properties"]) == {"tone", "language"}


def test_subgraphs_are_found_by_namespace(me):
    find = me.assistants.get_subgraphs

    assert list(find("nested")) == list(find("nested", "outer")) == ["outer"]
    assert list(find("nested", recurse=True)) == ["outer", "outer|inner"]
    assert list(find("nested", "outer", recurse=True)) == ["outer", "outer|inner"]
    assert find("nested", "outer|inner")["outer|inner"]["state_schema"]["title"] == "State"
    with pytest.raises(NotFoundError):
        find("nested", "other")
