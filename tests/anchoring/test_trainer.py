import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

from uws_crop.anchoring import Anchor, Windows, collate, weigh_spans
from uws_crop.anchoring.trainer import AnchorTrainer
from uws_crop.lab.errors import InputError
from uws_crop.tape import Tape

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*pin_memory", "ignore:`gradient_checkpointing` is deprecated", "ignore:The anchor has not landed"
)
RNG = np.random.default_rng(0)
LENGTH = RNG.integers(2, 9, 200)
TAPE = Tape(RNG.integers(30, size=LENGTH.sum()), LENGTH.cumsum() - LENGTH, LENGTH, RNG.integers(4, size=200))


def tiny(seed=0):
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0))
    return model, Anchor(model, ["transformer.h.0.mlp", "transformer.h.1"], [0, 1], "scaled", weight=3, seed=seed)


def fixed(packing="random"):
    return Windows(TAPE, 12, 8, packing=packing, fresh=False)


def flat_gradient(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


def one_large_batch(model, anchor, windows):
    """The gradient with no `Trainer`, and with the cross-entropy written out."""
    batch = collate(list(windows))
    ids, mask = batch["input_ids"], batch["attention_mask"]
    with anchor.watch() as states:
        logits = model(ids, attention_mask=mask).logits
    task = -logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[mask[:, 1:] == 1].mean()
    (task + anchor.loss(states, batch["visits"], mask)).backward()
    return flat_gradient(model)


def first_step(model, anchor, windows, folder, **arguments):
    gradients = []

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *args, **kwargs):
            gradients.append(flat_gradient(model))

    arguments = TrainingArguments(folder, max_steps=1, max_grad_norm=0, save_strategy="no", use_cpu=True, **arguments)
    AnchorTrainer(model, arguments, train_dataset=windows, anchor=anchor, callbacks=[Keep]).train()
    return gradients[0]


def agree(ours, expected, within=1e-5):
    assert (ours - expected).norm() < within * expected.norm()


@pytest.mark.parametrize(
    ("rows", "steps", "packing", "options"),
    [
        (8, 1, "random", {}),
        (1, 8, "random", {}),
        (3, 3, "whole", {}),  # padded, and the last micro-batch is short
        (2, 6, "random", {}),  # the epoch ends after four
        (2, 4, "random", {"gradient_checkpointing": True}),
    ],
)
def test_accumulation_gives_the_gradient_of_one_large_batch(rows, steps, packing, options, tmp_path):
    windows, (model, anchor) = fixed(packing), tiny()
    assert len({int((each.visits.label == 0).sum()) for each in windows}) > 1
    sizes = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": steps}
    agree(first_step(model, anchor, windows, tmp_path, **sizes, **options), one_large_batch(*tiny(), windows))


def test_it_does_so_for_a_model_whose_loss_the_trainer_divides(tmp_path):
    model, anchor = tiny()
    model.accepts_loss_kwargs = False
    ours = first_step(model, anchor, fixed(), tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4)
    agree(ours, one_large_batch(*tiny(), fixed()))


def test_it_does_so_with_lora_and_nearly_so_in_bfloat16(tmp_path):
    def adapted():
        model, anchor = tiny()
        lora = LoraConfig(r=2, target_modules=["c_fc"], fan_in_fan_out=True, task_type="CAUSAL_LM")
        return get_peft_model(model, lora), anchor

    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    agree(first_step(*adapted(), fixed(), tmp_path, **sizes), one_large_batch(*adapted(), fixed()))
    agree(first_step(*tiny(), fixed(), tmp_path, **sizes, bf16=True), one_large_batch(*tiny(), fixed()), within=0.03)


def test_it_does_so_across_two_processes(tmp_path):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([*command, __file__, tmp_path], check=True, timeout=300, env=environment)
    saved = [np.load(tmp_path / f"{rank}.npz") for rank in range(2)]
    agree(torch.from_numpy(saved[0]["gradient"]), one_large_batch(*tiny(), fixed()))
    assert not np.array_equal(saved[0]["window"], saved[1]["window"])


def test_default_arguments_train_log_evaluate_and_save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (model, anchor), seen = tiny(), []
    model.transformer.wte.register_forward_hook(  # saving runs the model too, in evaluation mode
        lambda table, ids, out: seen.extend(map(tuple, ids[0].tolist() if table.training else []))
    )
    trainer = AnchorTrainer(model, train_dataset=Windows(TAPE, 12, 8), eval_dataset=fixed(), anchor=anchor)
    trainer.train()
    assert len(seen) == 24 and len(set(seen)) > 20  # three epochs, on a tape so short that some offsets coincide
    assert 0 < trainer.state.log_history[-1]["pull_kept/1"] == anchor.pull_kept()[1] < 1

    batch = collate(list(fixed()))
    trainer.save_model("saved")
    loaded = GPT2LMHeadModel.from_pretrained("saved")
    assert torch.equal(Anchor.load("saved", loaded).read(batch["input_ids"]), anchor.read(batch["input_ids"]))
    expected = loaded(batch["input_ids"], labels=batch["input_ids"]).loss.item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_resumed_run_ends_where_an_unbroken_one_does(tmp_path):
    def train(checkpoint, model, anchor):
        arguments = TrainingArguments(tmp_path, save_steps=3, learning_rate=0.01, use_cpu=True)
        AnchorTrainer(model, arguments, train_dataset=Windows(TAPE, 12, 16), anchor=anchor).train(checkpoint)
        return model.state_dict(), anchor.pull_kept(), anchor.margins()

    unbroken = train(None, *tiny())
    middle = str(tmp_path / "checkpoint-3")  # of the second epoch
    torch.testing.assert_close(train(middle, *tiny(seed=1)), unbroken)  # the checkpoint's directions win
    torch.testing.assert_close(train(True, *tiny(seed=1)), unbroken)

    model, _ = tiny()
    with pytest.raises(InputError, match="other labels or layers"):
        train(middle, model, Anchor(model, "transformer.h.1", [0, 1]))
    Path(middle, "anchor.safetensors").unlink()
    torch.testing.assert_close(train(middle, *tiny())[0], unbroken[0])


def test_training_says_when_the_anchor_has_not_landed(tmp_path):
    model, anchor = tiny()
    with pytest.warns(UserWarning, match="has not landed for [01]: its margin is"):
        first_step(model, anchor, fixed(), tmp_path)


def test_a_collator_of_ones_own_may_add_the_visits(tmp_path):
    def own(rows):
        ids = torch.tensor([row["input_ids"] for row in rows])
        batch = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
        spans = [row["spans"] for row in rows if "spans" in row]
        return batch | ({"visits": weigh_spans(spans, batch["attention_mask"]).visits} if spans else {})

    def train(**arguments):
        (model, anchor), rows = tiny(), [{"input_ids": [1, 2, 3], "spans": [(-1, 3, 0), (0, 2, 1)]}] * 2
        AnchorTrainer(
            model, TrainingArguments(tmp_path, save_strategy="no", **arguments), own, rows, anchor=anchor
        ).train()
        return anchor.pull_kept()

    assert train(remove_unused_columns=False) == {0: 0.75, 1: 1}
    with pytest.raises(InputError, match="remove_unused_columns=False"):
        train()


def test_a_hopeless_run_is_refused_before_it_starts(tmp_path):
    (model, anchor), arguments = tiny(), TrainingArguments(tmp_path)
    with pytest.raises(InputError, match="never pulls the label 0"):
        AnchorTrainer(model, arguments, train_dataset=Windows(TAPE, 1), anchor=Anchor(model, "transformer.h", 0))
    with pytest.raises(InputError, match="another model"):
        AnchorTrainer(tiny()[0], arguments, train_dataset=fixed(), anchor=anchor)


if __name__ == "__main__":  # one of the two processes
    folder, fresh = Path(sys.argv[1]), Windows(TAPE, 12)
    gradient = first_step(*tiny(), fixed(), folder, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    np.savez(folder / f"{torch.distributed.get_rank()}.npz", gradient=gradient, window=fresh[0].inputs)
    torch.distributed.destroy_process_group()
