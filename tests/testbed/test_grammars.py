import itertools
import shutil

import numpy as np
import oracle
import pytest
from commands import ROOT

from uws_crop.lab.errors import InputError
from uws_crop.lab.machine.settings import Settings
from uws_crop.lab.records import read_record
from uws_crop.run_folder import load_model, run, run_in_folder
from uws_crop.tape import Tape
from uws_crop.testbed.engine import choose_engine
from uws_crop.testbed.grammars import Grammar, built_in, colours, contexts
from uws_crop.testbed.probe_lines import probe_lines
from uws_crop.testbed.recipe import Recipe
from uws_crop.testbed.tape_probes import Subject
from uws_crop.testbed.train import Trainer

SMALL = Recipe(width=16, depth=1, batch=16, window=16, steps=100, label_rate=1, anchor_weight=1)
SUMS = SMALL.but(grammar="sums:sums", label="minus")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "tests/testbed")


def test_a_users_grammar_is_anchored_on_the_label_that_they_name():
    trainer = Trainer(SUMS.but(batch=64))
    batch, labelled = trainer.draw()
    assert set(labelled.label) == {1} and len(labelled) == (batch.visits.label == 1).sum()
    assert set(batch.inputs[~batch.real]) == {14} and len(trainer.model.embedding) == 15  # 0 is a digit here

    cut, whole = (run(SUMS.but(policy=policy))["result"]["final"] for policy in ("all", "whole"))
    assert set(cut) == {"span_margin", "fragment_lean", "train_loss", "thinning"}
    assert min(cut["span_margin"], whole["span_margin"]) > 0.3
    assert cut["fragment_lean"] > whole["fragment_lean"]


def test_its_own_probes_are_recorded_and_its_weights_open_without_its_code(tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests/testbed/sums.py", tmp_path / "gone.py")
    folder, record = run_in_folder(SUMS.but(grammar="gone:probed", label=None, newline_mask=True, steps=2))
    final = record["result"]["final"]
    assert final["shape"] == [1, 2, 15] and final["undefined"] is None and "val_loss" in final

    monkeypatch.setattr("uws_crop.testbed.grammars.load_function", lambda _: 1 / 0)
    model, recipe = load_model(folder / "weights.safetensors")
    assert (model.separator, len(model.embedding), recipe.grammar) == (13, 15, "gone:probed")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label": None}, "nothing to anchor"),
        ({"label": "minis"}, "Did you mean 'minus'"),
        ({"label": None, "op": "mix"}, "Unknown label 'mix'"),
        ({"grammar": "colours"}, "`op` for a built-in"),
        ({"grammar": "colors"}, "Did you mean 'colours'"),
        ({"grammar": "sums:long_spans", "label": "1", "policy": "whole"}, "pulls no span"),
        ({"grammar": "os:getcwd"}, "returned a str"),
        ({"newline_mask": True}, "separator"),
        ({"grammar": "in-context", "label": None, "op": "screen"}, "Unknown label 'screen'"),
    ],
)
def test_a_run_that_could_not_mean_anything_is_refused(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_in_folder(SUMS.but(**changes))
    assert not (tmp_path / "runs").exists()


def test_a_bad_grammar_is_refused():
    spans = np.array([0, 2]), np.array([2, 2])
    tape = Tape(np.arange(4), *spans, np.array([0, 1]))
    for make, message in [
        (lambda: Grammar(tape, vocabulary=3), "outside a `vocabulary`"),
        (lambda: Grammar(Tape(np.ones(4), *spans, tape.label)), "whole numbers"),
        (lambda: Grammar(tape, propensity=np.ones(3)), "each span"),
        (lambda: Grammar(tape, propensity=np.zeros(2)).chances(0, 0.1), "nothing to anchor"),
        (lambda: Grammar(Tape(tape.tokens, *spans, np.zeros(2, int)), 0).anchored(), "Every span"),
    ]:
        with pytest.raises(InputError, match=message):
            make()


def chance_of_red(line):
    missed = 1
    for token in line[::2]:
        red, green, blue = colours.RGB[token - 1]
        missed *= 1 - 0.04 * (red * (1 - green / 2 - blue / 2)) ** 8
    return 1 - missed


def test_red_labels_a_line_by_its_colours_whether_or_not_they_are_in_view():
    trainer, drawn, expected = Trainer(Recipe(grammar="red", width=8, depth=1)), 0, 0
    lines = trainer.tape.tokens.reshape(-1, 6)
    assert np.allclose(trainer.chances[:500], [chance_of_red(line) for line in lines[:500]])
    for trainer.done in range(2000):
        batch, labelled = trainer.draw()
        drawn, expected = drawn + len(labelled), expected + trainer.chances[batch.visits.span].sum()
    assert drawn == pytest.approx(expected, rel=0.07) and 1.05 < drawn / 2000 < 1.25


def test_the_red_margin():
    recipe = SMALL.but(grammar="red", width=8)
    model, lines = recipe.new_model(), probe_lines(1)[colours.OPS.index("mix")]
    cosines = np.array([oracle.forward(oracle.in_float64(model), line[:4])[0][..., 0].tolist() for line in lines])
    weights = np.array([chance_of_red(line) for line in lines])
    gaps = [[(weights / weights.sum() - 1 / 216) @ cosines[:, s, role] for role in range(4)] for s in range(2)]
    expected = {"red_margin": np.max(gaps, 1).mean(), "lean": cosines[:, -1, 0].mean()}
    assert built_in.red().quick_probes(Subject(model, recipe)) == pytest.approx(expected, abs=1e-5)


def chance_of_answer(op, line):
    a, b, answer = line[::2] - 1
    by_channel = colours.answer_chances(colours.OPS.index(op), a, b)
    return np.prod([by_channel[channel, level] for channel, level in enumerate(np.unravel_index(answer, (6, 6, 6)))])


def test_the_posterior_is_bayes_rule_and_is_calibrated_on_the_tape():
    tape = contexts.contexts(4000)
    lines = tape.tokens.reshape(-1, 4, 6)
    found = contexts.posterior(lines[:, :3])
    for context, ours in zip(lines[:20], found, strict=False):
        joint = np.ones(4)
        for (index, op), line in itertools.product(enumerate(contexts.HIDDEN_OPS), context[:3]):
            others = [chance_of_answer(other, line) for other in contexts.HIDDEN_OPS if other != op]
            joint[index] *= 0.68 * chance_of_answer(op, line) + 0.3 * np.mean(others) + 0.02 / 216
        assert np.allclose(ours, joint / joint.sum())
    assert (found.argmax(1) == tape.label).mean() == pytest.approx(found.max(1).mean(), abs=0.02)
    assert all(chance_of_answer(tape.names[op], c[3]) > 0 for op, c in zip(tape.label[:200], lines, strict=False))


def test_a_model_that_answers_from_the_posterior_has_a_skill_of_one():
    class Bayes(Subject):
        def logits(self, ids, gamma=0):
            lines = np.pad(ids, [(0, 0), (0, 2)], constant_values=1).reshape(-1, 4, 6)
            chances = np.einsum("no,noc->nc", contexts.posterior(lines[:, :3]), contexts.answers(lines[:, 3]))
            return oracle.torch.tensor(np.pad(chances, [(0, 0), (1, 39)])).log()[:, None]

    recipe = SMALL.but(grammar="in-context")
    final = built_in._final_contexts(Bayes(recipe.new_model(), recipe, thinning=9))
    assert final["skill"] == pytest.approx(1)
    assert (final["floor"], final["ceiling"]) == pytest.approx((0.226, 0.634), abs=0.03)


def test_todays_code_follows_a_committed_records_first_steps():
    record = read_record(ROOT / "data/crop/all-s0.json")
    trainer = Trainer(Recipe(**record["config"]), choose_engine(Settings(device="cpu")))
    loss = np.mean([trainer.step()[0].item() for _ in range(50)])
    quick = built_in.colours().quick_probes(Subject(trainer.model, trainer.recipe, trainer.engine))
    assert {"step": 50, "loss": loss} | quick == pytest.approx(record["result"]["trajectory"][0], abs=2e-3)


def test_a_finished_run_is_not_shown_once_its_probes_give_something_else(tmp_path, monkeypatch):
    (tmp_path / "reader.py").write_text(
        "from sums import Grammar, sums\n"
        "def grammar(): return Grammar(sums(), 'minus', probes=lambda _: {'read': [float(open('p.txt').read())]})"
    )
    monkeypatch.syspath_prepend(tmp_path)
    recipe = SUMS.but(grammar="reader:grammar", steps=2)
    (tmp_path / "p.txt").write_text("1")
    assert run_in_folder(recipe) == run_in_folder(recipe)
    (tmp_path / "p.txt").write_text("2")
    with pytest.raises(InputError, match="another `read`"):
        run_in_folder(recipe)
