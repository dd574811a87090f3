"""Which parameter each of Adam's moments belongs to."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import torch

import gptmap
from gptmap import GptmapError, GptmapWarning
from gptmap.huggingface.optimizer_reader import read_named_adam
from gptmap.huggingface.source import SourceOptions, open_source

from families import FAMILIES, GPTJ, T5, weights
from sources import PREFIXES, save_torch
from support import assert_refused, live_model, write_config, write_model

each_trained_family = pytest.mark.parametrize("family", ["gpt2", "gptj", "t5"])
DECAY_EXEMPTIONS = {
    "vectors": lambda name, parameter: parameter.ndim == 1,
    "biases": lambda name, parameter: "bias" in name,
    "as the Trainer does": lambda name, parameter: "bias" in name or "ln_" in name or "layer_norm" in name,
}


def marked_adam(config, is_exempt=DECAY_EXEMPTIONS["vectors"], order=(False, True)):
    """Its first moments are the weights. Also gives the name of each number."""
    named = list(live_model(config).named_parameters())
    groups = [[entry for entry in named if is_exempt(*entry) == spared] for spared in order]
    adam = torch.optim.AdamW(
        [{"params": [x for _, x in group], "weight_decay": 0.0 if s else 0.5} for group, s in zip(groups, order)]
    )
    adam.state.update({x: {"step": torch.tensor(9.0), "exp_avg": x.data, "exp_avg_sq": x.data**2} for _, x in named})
    return adam.state_dict(), [name for group in groups for name, _ in group]


def read(config, optimizer):
    source = open_source(weights(config), SourceOptions(config))
    return read_named_adam(source, source.config.default_layout, optimizer)


def assert_named_right(family, optimizer):
    named = read(FAMILIES[family], optimizer)
    for name, weight in weights(FAMILIES[family]).items():
        state = named.states[name.replace(PREFIXES[family], "", 1)]
        assert np.array_equal(state.exp_avg.read(), weight), name
        assert np.array_equal(state.exp_avg_sq.read(), weight**2), name
    assert named.groups[0]["weight_decay"] == 0.5


@each_trained_family
@pytest.mark.parametrize("spared", DECAY_EXEMPTIONS)
@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_two_groups(family, spared, order):
    assert_named_right(family, marked_adam(FAMILIES[family], DECAY_EXEMPTIONS[spared], order)[0])


@each_trained_family
def test_state_that_is_keyed_by_name_in_any_order(family):
    adam, names = marked_adam(FAMILIES[family])
    state = {f"module.{names[number]}": own for number, own in reversed(adam["state"].items())}
    groups = [
        {**g, "params": sorted(f"module.{names[number]}" for number in g["params"])} for g in adam["param_groups"]
    ]
    assert_named_right(family, save_torch({"state": state, "param_groups": groups}, "optimizer.pt"))
    state.pop(f"module.{names[1]}")
    with pytest.raises(GptmapError, match=names[1].replace(PREFIXES[family], "", 1)):
        read(FAMILIES[family], {"state": state, "param_groups": groups})


def test_lightnings_checkpoint_warns_of_its_objects_once(convert):
    content = {"state_dict": weights(T5), "optimizer_states": [marked_adam(T5)[0]], "hparams": argparse.Namespace()}
    file = save_torch(content, write_config(Path("run"), T5) / "last.ckpt")
    with pytest.warns(GptmapWarning, match="Namespace"):
        assert_named_right("t5", file)
    with pytest.warns(GptmapWarning) as caught:
        checkpoint = convert(file, tp=2, optimizer=file, sync=False)
    assert len(caught) == 1
    assert gptmap.inspect(checkpoint).steps == 9


def test_poptorchs_empty_state_is_no_fresh_start(gptj):
    adam = {**marked_adam(GPTJ)[0], "state": {}}
    assert read(GPTJ, adam).states == {}
    save_torch({"optimizer": {**adam, "ipu_state": {"Accl1___x": np.ones(2)}}}, "training_state.pt")
    assert_refused("to-ipu", gptj, "--tp", 2, "--optimizer", "training_state.pt", saying=["PopTorch", "ipu_state"])


@pytest.mark.parametrize("kind", [torch.optim.NAdam, torch.optim.Adamax, torch.optim.RMSprop])
def test_other_optimizers(kind):
    model = live_model(GPTJ)
    optimizer = kind(model.parameters())
    sum(x.sum() for x in model.parameters()).backward()
    optimizer.step()
    with pytest.raises(GptmapError, match="not Adam or AdamW"):
        read(GPTJ, optimizer)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda adam: adam["param_groups"][0]["params"].__setitem__(1, 0), "twice"),
        (lambda adam: adam["param_groups"][0].update(lr=float("nan")), "nan where"),
        (lambda adam: adam["state"].pop(3), "Missing"),
        (lambda adam: adam["state"][1].update(step=8), "step counts differ"),
        (lambda adam: adam["state"][0].update(step=2**24 + 1), "16,777,216"),
        (lambda adam: adam["state"][0].update(exp_avg=None), "exp_avg of wte.weight"),
    ],
)
def test_state_that_cannot_be_right(spoil, words):
    adam = marked_adam(GPTJ)[0]
    spoil(adam)
    with pytest.raises(GptmapError, match=words):
        gptmap.to_ipu(weights(GPTJ), "out", config=GPTJ, tp=2, optimizer=adam, dry_run=True)


@pytest.mark.parametrize("family", ["llama", "gptneox", "bloom"])
def test_a_family_that_does_not_train(family):
    model = write_model(Path("model"), FAMILIES[family])
    assert_refused("to-ipu", model, "--tp", 2, "--optimizer", "fresh", saying="train")
