"""What the write-up of the tasks study, the README and the manual say in words is true of the committed records."""

from commands import ROOT

from uws_crop.lab.sweeps.study import read_study
from uws_crop.studies import tasks
from uws_crop.studies.shared.tidying import Measures
from uws_crop.studies.tasks.experiment import NOVELTIES

FOUND = read_study(tasks, ROOT / "data/tasks")
MEASURES = Measures(FOUND.records, tasks.arms)
MEANS = MEASURES.table.groupby("measure").value.mean()
MIX, NEW = (MEANS.filter(regex=f"^{name}/").rename(lambda measure: measure.partition("/")[2]) for name in NOVELTIES)
SOURCES = tasks.arms["minilm"].sources


def test_the_primary_verdicts():
    assert tasks.verdicts(FOUND.records).groupby("task").verdict.agg(list).to_dict() == {
        "new mix": ["supported", "contradicted", "supported", "supported", "supported"],
        "new topics": ["unresolved", "contradicted", "supported", "unresolved", "contradicted"],
    }


def test_no_source_had_a_judged_task_and_several_had_each_topic_of_a_new_mix():
    for record in FOUND.all():
        topics = record["result"]["topics"]
        sources = list(map(set, topics["sources"]))
        assert set(topics["new mix"][1]) not in sources
        assert all(sum(topic in source for source in sources) > 2 for topic in topics["new mix"][1])
        assert all(source.isdisjoint(topics["new topics"][1]) for source in sources)


def test_coefficients_win_on_a_new_mix_while_examples_are_few():
    numbers = [MIX[f"numbers/8/{name}"] for name in ("model", "feature", "mean + LoRA of rank 1", "mean + LoRA")]
    assert numbers == [16, 256, 3 * 256, 6144]
    assert tasks.level(MEASURES, "new mix", "accuracy/8/model", "accuracy/8/mean + LoRA").low > 0
    for ours, rival in (8, "LoRA"), (80, "LoRA"), (80, "head"):
        lead = tasks.level(MEASURES, "new mix", f"accuracy/{ours}/model", f"accuracy/80/mean + {rival}")
        assert lead.low < 0 < lead.high
    assert MIX["untrained/mean"] > (MIX["untrained/pretrained"] + MIX["accuracy/8/model"]) / 2


def test_coefficients_lose_on_new_topics_but_not_to_the_thinnest_adapter():
    for examples in 2, 8, 80:
        rivals = ["mean + LoRA of rank 1", "feature", "mean + head"]
        assert NEW[[f"accuracy/{examples}/{name}" for name in rivals]].is_monotonic_increasing
        assert NEW[f"accuracy/{examples}/model"] < NEW[f"accuracy/{examples}/feature"]


def test_share_needs_a_model_basis_and_known_topics_and_still_gains_nothing():
    plain, centred = (MIX[[f"auroc/start/{n}/{name}" for n in SOURCES]] for name in ("model", "model, centred"))
    assert plain.is_monotonic_increasing and abs(plain.to_numpy() - centred.to_numpy()).max() < 0.01
    assert abs(MIX["auroc/start/50/model"] - MIX["auroc/start/50/loss"]) < 0.02
    assert (MIX.filter(regex=r"auroc.*\d/feature") - 0.5).abs().max() < 0.02
    assert (NEW.filter(regex=r"auroc.*\d/(model|feature)") - 0.5).abs().max() < 0.04
    assert MIX["kept/model"] <= MIX["kept/all data"] < min(MIX["kept/loss"], MIX["kept/agreement"])
    assert NEW.filter(like="auroc").idxmax().endswith("/loss") and NEW["auroc/warm/50/agreement"] < 0.4


def test_the_basis_holds_little_of_an_adapter_for_new_topics():
    held = [f"captured/{n}/model, centred" for n in SOURCES]
    assert MIX[held].is_monotonic_increasing and NEW[held].between(1.5, 3).all()


def test_the_figures_that_other_pages_quote():
    readme, landing, manual = ((ROOT / page).read_text() for page in ("README.md", "index.qmd", "docs/subspace.md"))
    lead = tasks.level(MEASURES, "new mix", "accuracy/8/model", "accuracy/8/mean + head")
    assert all(f"by {lead:.1f} points" in page for page in (readme, landing, manual))
    assert f"AUROC of {MIX['auroc/start/50/model']:.2f}, against the loss's {MIX['auroc/warm/50/loss']:.2f}" in manual
    assert f"{MIX['auroc/start/50/agreement']:.2f} on a new mix" in manual
    assert f"{NEW['auroc/start/50/agreement']:.2f} on new topics, or {NEW['auroc/warm/50/agreement']:.2f}" in manual
