from xml.etree import ElementTree

import pytest

from evaltune.report.html import render_sweep_svg


def chart(*groups):
    """A group is a list of (dollars a case, loss), and its first run is its winner."""
    runs, picks = [], []
    for group in groups:
        names = [f"run {len(runs) + n}" for n in range(1, len(group) + 1)]
        picks.append({"runs": names, "winner": names[0]})
        for name, (usd, loss) in zip(names, group, strict=True):
            final = {"loss": loss, "low": loss - 0.05, "high": loss + 0.05, "usd_per_case": usd, "tokens": 40}
            runs.append({"run_id": name, "label": name, "final": final})
    return render_sweep_svg({"sweep": "sweep", "unpriced": [], "runs": runs, "picks": picks})


def kinds(svg):
    marks = ElementTree.fromstring(svg).findall(".//{*}g[@class]")
    return {int(mark.find("{*}text").text): mark.get("class") for mark in marks}


def test_a_run_is_beaten_only_by_a_cheaper_and_better_one_of_its_own_group():
    svg = chart([(0.004, 0.1), (0.001, 0.4), (0.002, 0.5), (0.004, 0.1)], [(0.009, 0.6), (0.008, 0.7)])
    assert kinds(svg) == {1: "winner", 2: "frontier", 3: "beaten", 4: "frontier", 5: "winner", 6: "frontier"}
    assert ">and 4<" in svg


@pytest.mark.parametrize(
    ("groups", "said"),
    [
        ([[(0.0001, 0.3), (0.02, 0.1)]], ">Dollars for 1,000 cases (log scale)<"),
        ([[(0, 0.3), (0.02, 0.1)]], ">Dollars for 1,000 cases<"),
        ([[(0, 0.3)]], ">Tokens a case<"),
        ([], ">No run was scored on validation.<"),
    ],
)
def test_the_cost_axis_suits_the_costs(groups, said):
    assert said in chart(*groups)
