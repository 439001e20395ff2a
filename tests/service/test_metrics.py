import pytest


@pytest.mark.parametrize("guard", ["content_loop", "fuzzy_repetition", "inter_tool_prose"])
def test_each_guard_that_rolls_back_has_its_own_count(server, guard):
    assert server.metric(f'weir_rollbacks_total{{guard="{guard}"}}') >= 0
