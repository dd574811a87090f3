"""Adam's state between torch and the IPU."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import gptmap
from gptmap import GptmapError, GptmapWarning, HostSession, training

from support import GPT2, GPTJ, PATCHED, assert_refused, assert_same, live_model, session_arrays, succeeds, variables


def train(model, optimizer, scheduler, steps):
    losses = []
    for step in steps:
        batch = training.get_preset("gpt2_micro").make_batch(step)
        loss = training.shifted_cross_entropy(model(**batch).logits, batch["input_ids"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(("preset", "layout"), [("gpt2_micro", "gpt2-pretraining"), ("gptj_micro", "gptj-lm")])
def test_a_run_that_visits_the_ipu_layout_has_exactly_the_same_losses(preset, layout):
    run = training.initialize_model_and_optimizers(preset, lr=3e-3, total_steps=20, warmup_steps=2, seed=0)
    train(*run, range(4))
    folder = training.save_epoch_checkpoint(*run, "run", 1)
    uninterrupted = train(*run, range(4, 8))

    options = {"tp": 4, "layout": layout, "dtype": "float32", "optimizer": folder / "latest_optimizer.pt"}
    gptmap.to_ipu(folder, "four", **options, **PATCHED)
    succeeds("reshard", "four", "two", "--tp", 2)
    assert not succeeds("to-hf", "two", "hf", "--optimizer").err
    assert gptmap.inspect("two").steps == 4

    def continued(with_state):
        model = transformers.AutoModelForCausalLM.from_pretrained("hf").train()
        optimizer = training.initialize_optimizer(model, lr=3e-3, eps=1e-3 if with_state else 1e-6)
        scheduler = training.initialize_scheduler(optimizer, 20, 2)
        scheduler.load_state_dict(torch.load(folder / "latest_scheduler.pt"))
        state = torch.load("hf/optimizer.pt", weights_only=True)
        optimizer.load_state_dict(state if with_state else {**state, "state": {}})
        return train(model, optimizer, scheduler, range(4, 8))

    assert continued(with_state=True) == uninterrupted
    assert continued(with_state=False) != uninterrupted


def marked(model, arrange, **options):
    """An AdamW whose moments are 2 and 4 times the weights."""
    matrices, vectors = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
    optimizer = torch.optim.AdamW(
        arrange(model, {"params": matrices}, {"params": vectors, "weight_decay": 0}), **options
    )
    for parameter in model.parameters():
        optimizer.state[parameter] = {
            "step": torch.tensor(9.0),
            "exp_avg": 2 * parameter.data,
            "exp_avg_sq": 4 * parameter.data,
        }
    return optimizer


ORDERS = {
    "one group": lambda model, decayed, rest: model.parameters(),
    "decayed first": lambda model, decayed, rest: [decayed, rest],
    "decayed last": lambda model, decayed, rest: [rest, decayed],
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("config", "layout"), [(GPT2, "gpt2-generation"), (GPTJ, "gptj-lm"), (GPTJ, "gptj-model")])
def test_each_moment_lies_where_its_weight_does(convert, order, config, layout):
    model = live_model(config)
    options = {"tp": 4, "layout": layout}
    optimizer = marked(model, ORDERS[order])
    found = variables(convert(model, optimizer=optimizer, **options, **PATCHED))
    exact = variables(convert(model, dtype="float32", pad_rows="zero", **options))
    for name, weight in exact.items():
        name = name[len("fwd.") :] if name.startswith("fwd.") else name
        assert found[f"fwd.{name}"].dtype == ("int32" if "offset" in name else "float16")
        if "offset" not in name:
            expected = {"first_order": 2 * weight, "second_order": 4 * weight, "step": np.array(9, np.float32)}
            assert_same({kind: found[f"optim.{name}.{kind}"] for kind in expected}, expected)
    session = HostSession(config, optimizer=True, **options)
    gptmap.load_into(session, model, optimizer=optimizer.state_dict())
    assert_same(session_arrays(session), found)


def test_new_tokens_and_a_new_head_start_with_zero_moments(convert):
    model = live_model(GPT2)
    checkpoint = convert(
        model, tp=2, layout="gpt2-classification", optimizer=marked(model, ORDERS["one group"]), **PATCHED
    )
    found = variables(checkpoint)
    rows = found["optim.transformer.embeddings.word.weight.first_order"].reshape(-1, 64)
    assert rows.any(axis=1).tolist() == [True] * 131 + [False] * 29
    assert found["optim.head.head.score.weight.step"] == 0
    folder = convert(checkpoint, gptmap.to_hf, optimizer=True)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    optimizer = training.initialize_optimizer(classifier)
    optimizer.load_state_dict(torch.load(folder / "optimizer.pt"))
    assert all(optimizer.state[p]["exp_avg"].shape == p.shape for p in classifier.parameters())


@pytest.mark.parametrize(
    ("arrange", "options", "words"),
    [
        (lambda model, decayed, rest: decayed["params"] + rest["params"], {}, "Wrong shape"),
        (lambda model, decayed, rest: [{"params": [p]} for p in model.parameters()], {}, "ambiguous"),
        (ORDERS["one group"], {"amsgrad": True}, "amsgrad"),
    ],
)
def test_what_is_ambiguous_is_refused(convert, arrange, options, words):
    model = live_model(GPTJ)
    with pytest.raises(GptmapError, match=words):
        convert(model, tp=2, optimizer=marked(model, arrange, **options))


def test_what_is_no_adam_state_is_refused(gpt2, convert):
    torch.save(torch.optim.SGD(live_model(GPT2).parameters(), lr=1).state_dict(), "sgd.pt")
    assert_refused("to-ipu", gpt2, "--tp", 2, "--optimizer", "sgd.pt", saying="not Adam")
    assert_refused("to-ipu", gpt2, "--tp", 2, "--optimizer", "absent.pt", saying="absent.pt")
    assert_refused("to-hf", convert(gpt2, tp=2), "--optimizer", saying="no optimizer state")
    with pytest.raises(GptmapError, match="no optimizer variables"):
        gptmap.load_into(HostSession(GPT2), gpt2, optimizer="fresh")


def test_hyperparameters_are_given_or_assumed_aloud(gptj, convert):
    with pytest.warns(GptmapWarning, match=r"Assumed betas = \(0.9, 0.999\), eps = 1e-06;"):
        gptmap.to_hf(convert(gptj, tp=2, optimizer="fresh"), "hf", optimizer=True, lr=0.5, weight_decay=0.2)
    groups = torch.load(Path("hf/optimizer.pt"))["param_groups"]
    assert [(group["lr"], group["weight_decay"], group["eps"]) for group in groups] == [
        (0.5, 0.2, 1e-6),
        (0.5, 0, 1e-6),
    ]
