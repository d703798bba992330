import pandas as pd
import pytest
from commands import ROOT

from uws_crop.lab.errors import InputError
from uws_crop.studies import fragments


def made_up(anchored, other, loss):
    def rows(seed):
        scores = {"anchored": anchored + seed / 1000, "other": other}
        losses = {"loss": loss, "loss_at_mean": 1.0}
        return [{"lines": lines, "length": 2, "share": x, "agreement": x, **losses} for lines, x in scores.items()]

    return {"all": {seed: {"result": {"auroc": rows(seed)}} for seed in range(3)}}


@pytest.mark.parametrize(
    ("aurocs", "tells", "beats"),
    [((0.9, 0.5, 0.5), True, True), ((0.9, 0.8, 0.901), False, False), ((0.7, 0.2, 0.5), False, True)],
)
def test_every_branch(aurocs, tells, beats):
    row = fragments.verdicts(made_up(*aurocs)).loc["all", "share"]
    assert (row["tells"], row["beats loss"], row["beats loss_at_mean"]) == (tells, beats, False)


def test_the_study_at_toy_size(monkeypatch, tmp_path):
    config = fragments.Fragments(sources=2, steps=3, rank=2, lines=4)
    monkeypatch.chdir(ROOT)
    records = {"all": {0: fragments.run(config)}}
    patterns = pd.DataFrame(records["all"][0]["result"]["patterns"]).set_index(["lines", "first", "last"])
    newline = patterns.loc[:, 5, 5]  # the same token, whatever the op
    assert len(patterns) == 22 and newline["share"].std() < 1e-6 < patterns["share"].std()
    assert len(fragments.verdicts(records)) == 2
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="Run this study in a clone"):
        fragments.run(config)
