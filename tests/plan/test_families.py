"""Plans for the families with experts, recurrent layers or uneven heads."""

from dataclasses import replace

import pytest

from hpcopt.plan.search.layouts import grids_of
from hpcopt.plan.search.request import SearchScope
from tests.plan.questions import ask, gpus, plan_json


def test_ep_is_searched_and_handed_on(capsys):
    words = (
        "--model gpt-oss-20b --gpu H100 --ranks 8 --tp 1 --pp 1 --zero-stage 1 --offload none --seq-len 4096"
    )
    plan = plan_json(capsys, *words.split())
    assert plan["fits"] and plan["layout"]["ep"] > 1 and plan["time"]["ep_s"] > 0
    assert f"--ep {plan['layout']['ep']}" in plan["command"]
    assert not plan_json(capsys, *words.split(), "--ep", 1)["fits"]


@pytest.mark.parametrize("model", ["qwen3.5-4b", "gemma-4-26b-a4b"])
def test_a_layout_that_a_family_cannot_take_is_never_tried(model):
    question = replace(ask(model, gpus(80, 8), seq_len=32768), reach=SearchScope.ALL)
    grids = [each.base.grid for each in grids_of(question)]
    assert {grid.cp for grid in grids} == {1} and {grid.tp for grid in grids} == {1, 2, 4, 8}
