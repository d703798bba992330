import numpy as np
import pandas as pd
import pytest
from commands import ROOT

from uws_crop.lab.records import read_record
from uws_crop.run_folder import load_model
from uws_crop.studies import crop
from uws_crop.studies.crop import gates
from uws_crop.studies.crop.published import PUBLISHED, VERDICTS
from uws_crop.studies.shared.estimates import estimate
from uws_crop.studies.shared.support import plausible_means
from uws_crop.studies.shared.tidying import Measures
from uws_crop.testbed.grammars.colours import OPS
from uws_crop.testbed.task_probes import readout_gap


def made_up(noise=0.0):
    """Five seeds of each arm, whose means are the published ones."""
    rng, records = np.random.default_rng(0), {}
    for arm, recipe in crop.arms.items():
        offsets = rng.normal(0, noise, 5)
        for seed, offset in enumerate(offsets - offsets.mean()):
            usual = {"lean": 0.0, "fragment_lean": 0.0, "op_margin": 0.9, "eem.difference": 0.97}
            final = {name: PUBLISHED[name].get(arm, value) for name, value in usual.items()}
            measures = {
                "eem": dict.fromkeys(OPS, 0.5) | {"difference": final.pop("eem.difference")},
                "fragment_loss": 2.0,
            }
            final |= measures | {"lean": final["lean"] + offset, "suppression": [{"gamma": 1.0, **measures}]}
            records.setdefault(arm, {})[seed] = {"config": dict(recipe), "result": {"final": final, "trajectory": []}}
    return records


MEANS = Measures(made_up(), crop.arms, gates.scalars).table.groupby(["measure", "arm"]).value.mean().to_dict()


def test_the_published_figures_give_the_published_verdicts():
    verdicts = crop.verdicts(made_up())
    assert verdicts["verdict"][list(VERDICTS)].to_dict() == VERDICTS
    assert verdicts["verdict"]["rule"] == "half" and verdicts["firm"].all()


def test_noisy_seeds_keep_the_verdict_but_not_its_support():
    verdicts = crop.verdicts(made_up(noise=0.2))
    assert verdicts["verdict"]["H1"] == "pass" and not verdicts["firm"]["H1"] and verdicts["firm"]["H3"]


def test_a_partial_study():
    records = {arm: {0: made_up()[arm][0]} for arm in ("control", "all", "whole", "knowable")}
    verdicts = crop.verdicts(records)
    assert verdicts["verdict"][["H1", "H3", "H4"]].tolist() == ["not run", "pass", "not run"]
    assert not verdicts["firm"].any()


def test_plausible_means_follow_the_paired_interval():
    table = pd.DataFrame(np.random.default_rng(1).normal(size=(5, 2)))
    draws = plausible_means(table, 200_000)
    assert (draws[0] - draws[1]).quantile([0.025, 0.975]).tolist() == pytest.approx(
        estimate(table[0] - table[1])[1:3], abs=0.02
    )


UNREADABLE = {"lean all": 0.08}
PARTIAL = {"lean whole": 0.05}
SHORT_LEANS = {"lean all-short": 0.2}
H2_HOLDS = {"op_margin cut-only": 0.82, "eem.difference all-short": 0.96}


@pytest.mark.parametrize(
    ("gate", "changes", "expected"),
    [
        ("H1", UNREADABLE, "unresolved"),
        ("H1", PARTIAL, "partial"),
        ("H1", {"lean whole": -0.07}, "partial"),
        ("H1", {"lean cut-only": 0.03}, "partial"),
        ("H1", {"lean cut-only": 0.015}, "miss"),
        ("H1", {"lean whole": 0.07}, "miss"),
        ("H2", H2_HOLDS, "pass"),
        ("H2", H2_HOLDS | {"op_margin half": 0.80}, "miss"),
        ("H2", H2_HOLDS | {"eem.mix all-tied": 0.47}, "miss"),
        ("H2", H2_HOLDS | {"eem.difference all-2500": 0.5}, "pass"),
        ("H3", {"fragment_lean knowable": 0.5}, "partial"),
        ("H3", {"fragment_lean knowable": 0.5, "fragment_lean whole": 0.5}, "miss"),
        ("H3", {"fragment_lean control": 0.5}, "miss"),
        ("H4", SHORT_LEANS, "pass"),
        ("H4", {"lean all-short": 0.4, "lean whole-short": 0.1}, "partial"),
        ("H4", {"lean whole-short": 0.1}, "miss"),
        ("H5", {"lean whole-mask": 0}, "partial"),
        ("H5", {"lean whole-mask": 0, "lean whole-tied": 0}, "miss"),
        ("rule", {"lean scaled": 0.03}, "scaled"),
        ("rule", {"lean scaled": 0.03, "op_margin scaled": 0.5}, "half"),
        ("rule", {"lean half": 0.05}, "whole"),
        ("rule", {"eem.mix half": 0.4}, "whole"),
        ("rule", {"eem.mix half": 0.4, "eem.mix whole": 0.4}, "all"),
        ("rule", PARTIAL | {"lean half": 0.06}, "half"),
        ("rule", PARTIAL | {"lean half": 0.08}, "whole"),
        ("rule", {"lean whole": 0.07}, "all"),
        ("rule", UNREADABLE, "all"),
        ("rule", UNREADABLE | SHORT_LEANS, "whole"),
        ("rule", UNREADABLE | SHORT_LEANS | {"lean whole-short": 0.1}, "all"),
        ("rule", UNREADABLE | SHORT_LEANS | {"op_margin whole": 0.5}, "all"),
        ("Q1", {}, "window"),
        ("Q1", H2_HOLDS, "neither"),
        ("Q1", H2_HOLDS | {"eem.difference all-2500": 0.9}, "steps"),
        ("Q1", {"eem.difference all-2500": 0.9}, "window and steps"),
        ("Q2", {}, "neither"),
        ("Q2", {"others_lost.1 all": 0.03}, "other ops"),
        ("Q2", {"fragments_lost.1 all": 0.03}, "fragments"),
        ("Q3", {}, "pass"),
        ("Q3", {"fragment_lean all-packed": 0.06}, "partial"),
        ("Q3", {"lean control-packed": 0.06}, "partial"),
        ("Q3", {"op_margin all-packed": 0.7}, "partial"),
        ("Q3", {"lean all-packed": 0.06, "eem.mix all-packed": 0.47}, "miss"),
    ],
)
def test_every_branch(gate, changes, expected):
    assert gates.GATES[gate](MEANS | {tuple(key.split()): value for key, value in changes.items()}) == expected


def test_the_committed_weights_are_those_of_the_committed_records():
    for arm in ("all", "whole", "control"):
        model, recipe = load_model(ROOT / f"data/crop/{arm}-s0.safetensors")
        final = read_record(ROOT / f"data/crop/{arm}-s0.json")["result"]["final"]
        assert recipe == crop.arms[arm] and readout_gap(model) == pytest.approx(final["readout_gap"], abs=1e-4)


def test_a_verdict_that_rests_on_an_arm_with_one_seed_has_no_support():
    records = made_up(noise=0.2)
    verdicts = crop.verdicts(records | {"cut-only": {0: records["cut-only"][0]}})
    assert np.isnan(verdicts["support"]["H1"]) and verdicts["firm"]["H3"]
