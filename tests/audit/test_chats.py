"""The audit of chats, against the datasets that the installed SFTTrainer prepares."""

import json
import shutil
import sys

import nbformat
import pytest
from chatting import (
    as_completions,
    as_texts,
    count_trained,
    loss_options,
    make_chats,
    make_tokenizer,
    packing_options,
    said,
    sft_trainer,
)
from commands import ROOT, run

from uws_crop.audit.chats import audit_chats
from uws_crop.audit.job import Audit, audit_in_folder
from uws_crop.corpus.chats import read_chats
from uws_crop.corpus.pieces import CHAT_PACKINGS, pack_chats
from uws_crop.lab.errors import InputError

TOKENIZER = make_tokenizer()


@pytest.fixture
def saved(tmp_path):
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")

    def save(rows, **parameters):
        (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        files = {"corpus": tmp_path / "chats.jsonl", "tokenizer": tmp_path / "tokenizer"}
        return Audit(**files | {"window": 64, "windows": []} | parameters)

    return save


@pytest.mark.parametrize(
    ("form", "window", "loss"),
    [
        (list, 64, "answers"),
        (list, 30, "answers"),
        (list, 64, "all"),
        (as_completions, 64, "answers"),
        (as_texts, 24, "answers"),
    ],
)
def test_the_counts_are_those_of_sft_trainer(form, window, loss):
    rows = form(make_chats(25))
    result = audit_chats(read_chats(rows, TOKENIZER, loss), window, windows=[])
    uncut = sft_trainer(rows, TOKENIZER, max_length=None, **loss_options(rows, loss)).train_dataset
    total = sum(label != -100 for labels in uncut["labels"] for label in labels)
    for packing in CHAT_PACKINGS:
        trainer = sft_trainer(rows, TOKENIZER, **packing_options(packing, window), **loss_options(rows, loss))
        sizes = [len(ids) for ids in trainer.train_dataset["input_ids"]]
        trained, orphans = count_trained(trainer, TOKENIZER)
        if loss == "all":  # only an answer's tokens can be orphans
            answers = sft_trainer(rows, TOKENIZER, **packing_options(packing, window), assistant_only_loss=True)
            orphans = count_trained(answers, TOKENIZER)[1]
        assert result["packings"][packing] | {"policies": None} == {
            "orphaned": pytest.approx(orphans / total),
            "never_trained": pytest.approx(1 - trained / total),
            "padding": pytest.approx(1 - sum(sizes) / len(sizes) / window),
            "rows": len(sizes),
            "tokens": sum(sizes),
            "trained": trained,
            "orphans": orphans,
            "policies": None,
        }


def test_only_grounded_masks_just_the_orphans():
    def nothing(view):
        return 0 * view.first

    result = audit_chats(read_chats(make_chats(50), TOKENIZER), 64, "wrapped", [], nothing)
    policies = result["packings"]["wrapped"]["policies"]
    assert policies["grounded"] == {"orphans_kept": 0, "sound_kept": 1}
    assert policies["own:nothing"] == {"orphans_kept": 0, "sound_kept": 0}
    assert policies["knowable"]["orphans_kept"] > 0 < policies["whole"]["orphans_kept"]
    assert len(result["fragments"]) == 3 and all(each["lost_before"][0] == "{" for each in result["fragments"])


@pytest.mark.parametrize(
    ("packing", "window", "said", "unsaid"),
    [
        ("bfd", 512, "Your packing is fine", "longer"),
        ("bfd_split", 512, "Your packing is fine", "without their"),
        ("bfd", 64, "chats are longer", "masks"),
        ("wrapped", 64, "without their question", "fine"),
        ("truncate", 8, "trains on nothing", "fine"),
        ("truncate", 8, "No packing trains any", "0%"),
        ("bfd", 64, "needs no mask, but it never trains", "fine"),
        ("wrapped", 64, "`bfd` none, though it never trains", "no harm"),
    ],
)
def test_the_advice(packing, window, said, unsaid):
    result = audit_chats(read_chats(make_chats(30), TOKENIZER), window, packing, [])
    advice = " ".join(result["recommendation"]["sentences"])
    assert said in advice and unsaid not in advice


def test_of_packings_that_lose_nothing_the_advice_names_one_that_packs():
    rows = [{"prompt": "Is it raining?", "completion": " No."}] * 20
    advice = audit_chats(read_chats(rows, TOKENIZER), 48, "wrapped", [])["recommendation"]["sentences"]
    assert "with `bfd` would train 100%" in advice[-1]


def test_trls_packing_switch_is_not_a_packing():
    chats = read_chats(make_chats(2), TOKENIZER)
    for use in audit_chats, pack_chats:
        with pytest.raises(InputError, match="Unknown packing 'True'"):
            use(chats, 64, True)


def test_every_form_of_file_is_audited_as_chats(saved, tmp_path):
    rows, names = make_chats(9, exchanges=1), {"user": "human", "assistant": "gpt"}
    shared = [[{"from": names[each["role"]], "value": each["content"]} for each in row["messages"]] for row in rows]
    forms = rows, as_completions(rows), [{"conversations": each, "label": "x"} for each in shared]
    results = [audit_in_folder(saved(form), tmp_path / str(i))[1]["result"] for i, form in enumerate(forms)]
    assert results[0] == results[1] == results[2] and results[0]["packing"] == "truncate"


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [({"tokenizer": None}, "`tokenizer`"), ({"packing": "random"}, "bfd"), ({"window": 1}, "from 2")],
)
def test_a_parameter_that_does_not_suit_chats_is_named(saved, tmp_path, parameters, cause):
    with pytest.raises(InputError, match=cause):
        audit_in_folder(saved(make_chats(3), **parameters), tmp_path / "out")


def test_an_edit_to_the_users_policy_makes_another_audit(saved, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "chat_policy.py").write_text("def mine(view): return view.first == 0")
    config = saved(make_chats(3), policy="chat_policy:mine")
    assert "chat_policy:mine" in audit_in_folder(config, tmp_path / "out")[1]["result"]["packings"]["bfd"]["policies"]
    (tmp_path / "chat_policy.py").write_text("def mine(view): return view.first < 10")
    del sys.modules["chat_policy"]
    with pytest.raises(InputError, match="its policy differs"):
        audit_in_folder(config, tmp_path / "out")


def test_the_notebook_leads_with_the_shares_and_keeps_text_as_text(saved, tmp_path):
    saved([{"messages": said("<img src=x>$a$", "<img src=x>$a$" * 3)}] * 9)
    shutil.copy(ROOT / "nbs/audit.ipynb", tmp_path)
    output = run(
        tmp_path,
        "papermill audit.ipynb -p corpus chats.jsonl -p tokenizer tokenizer -p window 48 -p packing wrapped -p out out",
    )
    assert output.index("never trained") < output.index("chat_dataset")
    cells = nbformat.read(tmp_path / "out/audit.ipynb", 4).cells
    rendered = json.dumps([output.get("data") for cell in cells for output in cell.get("outputs", [])])
    assert "&lt;img src=x&gt;&#36;a&#36;" in rendered and "<img" not in rendered
