"""Models inside other models."""

import re
from pathlib import Path

import numpy as np
import pytest

import gptmap
from gptmap import GptmapError, GptmapWarning, HostSession

from families import FAMILIES, GPT2, LLAMA, weights
from sources import PREFIXES, assert_clean, each_family, logical, save_torch, under
from support import assert_refused, assert_same, cli, session_arrays, succeeds, variables, write_config, write_model

pytestmark = pytest.mark.any_stack
VALUE_HEAD = {"v_head.summary.weight": np.ones((1, 64), np.float32), "v_head.norm.weight": np.ones(64, np.float32)}


def negated(tensors):
    return {name: -x for name, x in tensors.items()}


def inside_layers(wrapper, tensors):
    return {re.sub(r"\.([01])\.", rf".\1.{wrapper}.", name, count=1): x for name, x in tensors.items()}


WRAPPINGS = {
    "usual prefixes": lambda own: under("module._orig_mod.model.", own),
    "usual wrappers": lambda own: {"state_dict": {"module": own}, "ema": negated(own), "model": {"width": 3}},
    "another prefix": lambda own: under("policy.net.", own),
    "another wrapper": lambda own: {"run": {"net": own}, "rng": np.ones(3), "optim": {"state": {0: np.ones(2)}}},
    "compiled": lambda own: inside_layers("_orig_mod", own),
    "FSDP": lambda own: inside_layers("_fsdp_wrapped_module._checkpoint_wrapped_module", own),
}


@each_family
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_one_model_is_found(family, wrapping):
    assert_clean(family, WRAPPINGS[wrapping](weights(FAMILIES[family])), config=FAMILIES[family])


@each_family
def test_bare_keys(family):
    config = FAMILIES[family]
    assert_clean(family, {n.replace(PREFIXES[family], "", 1): x for n, x in weights(config).items()}, config=config)


@each_family
@pytest.mark.parametrize(("outer", "prefix"), [("", "student"), ("module.", "student."), ("nets.", "nets.student")])
def test_a_prefix_picks_one_of_several(family, outer, prefix):
    config = FAMILIES[family]
    own = weights(FAMILIES[family])
    both = under(outer, {**under("student.", own), **under("student_ema.", negated(own))})
    with pytest.raises(GptmapError, match=rf'(?s)student\..*student_ema\..*prefix="{outer}student"'):
        logical(both, config)
    with pytest.warns(GptmapWarning, match=f"drops {len(own)} tensors"):
        assert_clean(family, both, config=config, prefix=prefix)
    assert_clean(family, both, config=config, ignore=f"{outer}student_ema.*")
    with pytest.raises(GptmapError, match="matches nothing"):
        logical(both, config, prefix=f"{outer}stud")


def test_a_prefix_wins_over_the_usual_wrappers():
    content = {"model": negated(weights(LLAMA)), "ema": weights(LLAMA)}
    with pytest.warns(GptmapWarning, match="drops"):
        assert_clean("llama", content, config=LLAMA, prefix="ema")


@each_family
@pytest.mark.parametrize("glob", ["v_head.*", "policy.v_head.*"])
def test_extra_tensors_are_refused_unless_ignored(family, glob):
    config = FAMILIES[family]
    tensors = under("policy.", {**weights(config), **VALUE_HEAD})
    with pytest.raises(gptmap.MismatchError, match=r'ignore="v_head\.\*"') as caught:
        logical(tensors, config)
    assert caught.value.unknown == tuple(under("policy.", VALUE_HEAD))
    assert_clean(family, tensors, config=config, ignore=[glob])


@pytest.mark.parametrize("glob", ["h.2.*", "transformer.h.2.*", "student.transformer.h.2.*"])
def test_a_glob_matches_with_any_part_of_the_prefix(glob):
    assert_clean("gpt2", under("student.", weights({**GPT2, "n_layer": 3})), config=GPT2, ignore=glob)


def test_what_remains_is_checked_strictly():
    with pytest.raises(gptmap.MismatchError, match="Missing"):
        logical(weights(LLAMA), LLAMA, ignore="norm.*")
    with pytest.warns(GptmapWarning, match="v_haed.* matches no tensor"):
        assert_clean("llama", weights(LLAMA), config=LLAMA, ignore="v_haed.*")


@pytest.mark.every_stack
@pytest.mark.parametrize("choice", [{"prefix": ["a"]}, {"ignore": 5}, {"ignore": [None]}, {"adapter": 5}])
def test_options_of_the_wrong_kind(choice):
    with pytest.raises(GptmapError, match=r"as text|path or a Hub id"):
        logical(weights(LLAMA), LLAMA, **choice)


def test_every_reader_takes_the_options(convert):
    own = weights(LLAMA)
    folder = write_config(Path("run"), LLAMA)
    save_torch({"student": {**own, **VALUE_HEAD, "steps": np.ones(1)}, "teacher": negated(own)}, folder / "last.pt")
    options = ["--prefix", "student", "--ignore", "v_head.*", "--ignore", "steps"]
    clean = convert(write_model(Path("clean"), LLAMA), tp=2)
    assert "under teacher" in succeeds("to-ipu", folder, "out", "--tp", 2, *options).err
    assert_same(variables(Path("out")), variables(clean))
    assert succeeds("inspect", folder, "--json", *options).out == succeeds("inspect", "clean", "--json").out
    assert cli("inspect", folder).status == cli("inspect", clean, *options).status == 2
    assert_refused("to-ipu", folder, "--tp", 2, *options[:2], saying="--ignore")

    session = HostSession(LLAMA, tp=2)
    with pytest.warns(GptmapWarning, match="teacher"):
        gptmap.load_into(session, folder, prefix="student", ignore=["v_head.*", "steps"])
    assert_same(session_arrays(session), variables(clean))
