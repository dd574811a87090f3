"""HostSession does what TaskSession does, and raises where it does."""

import json
from pathlib import Path

import numpy as np
import pytest

import gptmap
from gptmap import GptmapError, GptmapWarning, HostSession

from support import GPT2, GPTJ, assert_same, session_arrays, weights


@pytest.fixture
def session():
    filled = HostSession(GPTJ, tp=2)
    gptmap.load_into(filled, weights(GPTJ), config=GPTJ)
    return filled


def loaded(*arguments, **options):
    other = HostSession(GPTJ, tp=2)
    other.load_checkpoint(*arguments, **options)
    return session_arrays(other)


def test_the_folder_is_a_str_called_checkpoint_dir(session):
    session.save_checkpoint(checkpoint_dir="saved")
    assert_same(loaded(checkpoint_dir="saved", report_missing="error", skip_memmap=True), session_arrays(session))
    for call in (loaded, session.save_checkpoint):
        with pytest.raises(TypeError):
            call(path="saved")
        with pytest.raises(AttributeError, match="str"):
            call(Path("saved"))


def test_only_saving_expands_a_tilde_and_loading_reads_a_glob(session, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    session.save_checkpoint("~/run[1]")
    with pytest.raises(ValueError, match="Only one"):
        loaded("run[1]", report_missing="error")
    Path("run[1]").rename("run")
    with pytest.raises(ValueError, match="Only one"):
        loaded("~/run", report_missing="error")


@pytest.mark.parametrize(("options", "kept"), [({}, 1), ({"optimizer": True}, 4)])
def test_saving_to_more_folders_than_are_kept_warns(options, kept):
    session = HostSession(GPTJ, **options)
    for number in range(kept):
        session.save_checkpoint(f"step{number}")
    with pytest.warns(GptmapWarning, match="would delete .*step0"):
        session.save_checkpoint("next")
    assert Path("step0/session_info.json").exists()


def test_with_a_limit_the_oldest_folders_own_files_are_deleted():
    session = HostSession(GPTJ, max_checkpoints=2)
    for name in "abc":
        session.save_checkpoint(name)
    Path("b/notes.txt").write_text("mine")
    session.save_checkpoint("d")
    assert sorted(path.name for path in Path().iterdir()) == ["b", "c", "d"]
    assert [path.name for path in Path("b").iterdir()] == ["notes.txt"]
    with pytest.raises(FileNotFoundError, match="max_checkpoints"):
        session.save_checkpoint("c")
    assert gptmap.inspect("c").layout == "gptj-lm"


def test_variables_are_compared_before_writing_and_keys_after(session):
    session.add_session_state_info({"epoch": 1})
    session.save_checkpoint("saved")
    other = HostSession(GPTJ, tp=2)
    with pytest.raises(ValueError, match="epoch") as caught:
        other.load_checkpoint("saved", "error")
    assert isinstance(caught.value, GptmapError)
    assert_same(session_arrays(other), session_arrays(session))
    Path("saved/model/fwd.lm_head.ln_f.bias.npz").unlink()
    other = HostSession(GPTJ, tp=2)
    with pytest.raises(ValueError, match=r"ln_f\.bias"):
        other.load_checkpoint("saved", "error")
    assert not any(array.any() for array in session_arrays(other).values())
    with pytest.warns(UserWarning, match="Only one"):
        other.load_checkpoint("saved")
    assert other.session_state == {"steps": 0, "epoch": 1}
    assert session_arrays(other)["fwd.lm_head.ln_f.weight"].any()


@pytest.mark.parametrize(("options", "error"), [({"tp": 4}, ValueError), ({"tp": 2, "dtype": "float32"}, TypeError)])
def test_another_shape_or_dtype_is_always_an_error(session, options, error):
    session.save_checkpoint("saved")
    with pytest.raises(error):
        HostSession(GPTJ, **options).load_checkpoint("saved", "none")


def test_without_its_file_the_session_state_starts_afresh(session):
    session.save_checkpoint("saved")
    Path("saved/session_info.json").unlink()
    session.add_session_state_info({"steps": 5, "epoch": 1})
    session.load_checkpoint("saved", "none")
    assert session.session_state == {"steps": 0}


def test_a_real_pretraining_session_has_total_steps_only_once_its_script_adds_them(gpt2, convert):
    checkpoint = convert(gpt2, tp=1, layout="gpt2-pretraining")
    options = {"layout": "gpt2-pretraining"}
    assert HostSession(GPT2, **options).session_state == {"steps": 0}
    with pytest.raises(ValueError, match="total_steps"):
        HostSession(GPT2, **options).load_checkpoint(str(checkpoint), "error")
    session = HostSession(GPT2, **options)
    session.add_session_state_info({"total_steps": 9})
    session.load_checkpoint(str(checkpoint), "error")
    (checkpoint / "session_info.json").write_text('{"steps": 3}')
    HostSession(GPT2, **options).load_checkpoint(str(checkpoint), "error")
    with pytest.raises(ValueError, match="total_steps"):
        session.load_checkpoint(str(checkpoint), "error")


def test_the_data_loader_saves_and_resumes(session):
    calls = []

    class Loader:
        def save(self, file):
            Path(file).write_text("place")

        def resume(self, filename):
            calls.append(Path(filename).read_text())

        def get_state(self):
            calls.append("state")

    session.save_checkpoint("without")
    assert not Path("without/dataloader.bin").exists()
    other = HostSession(GPTJ, tp=2)
    with pytest.raises(ValueError, match="save and resume"):
        other.dataloader = []
    other.dataloader = Loader()
    other.save_checkpoint("with")
    session.load_checkpoint("with", "error")
    assert calls == []
    other.load_checkpoint("with", "error")
    assert calls == ["place", "state"]
    with pytest.raises(FileNotFoundError):
        other.load_checkpoint("without")


def test_a_new_state_tree_decides_the_names_and_the_rest_lives_on():
    session = HostSession(GPTJ, tp=2, optimizer=True)
    whole = session.state
    step = session.state.optim.lm_head.ln_f.bias.step
    session.write_variable_data(tensor=step, data=7)
    session.state = session.state.fwd
    session.save_checkpoint("saved")
    assert sorted(path.stem for path in Path("saved/model").iterdir()) == sorted(session_arrays(session))
    assert "lm_head.ln_f.bias" in session_arrays(session)
    session.load_checkpoint("saved", "error")
    session.state = whole
    assert session.get_tensors_data([step]) == {step: 7}
    assert json.loads(Path("saved/session_info.json").read_text()) == {"steps": 0}


def test_the_argument_is_called_tensor(session):
    bias = session.state.fwd.lm_head.ln_f.bias
    session.write_variable_data(tensor=bias, data=np.ones(64, np.float16))
    assert session.get_tensor_data(tensor=bias).tolist() == [1] * 64
    with pytest.raises(TypeError):
        session.get_tensor_data(variable=bias)
    with pytest.raises(ValueError, match="shape"):
        session.write_variable_data(bias, 1.0)


def test_load_from_session_copies_what_both_have(session):
    training = HostSession(GPTJ, tp=2, optimizer=True)
    training.load_from_session(session)
    assert_same(
        {name: x for name, x in session_arrays(training).items() if "optim" not in name}, session_arrays(session)
    )
    with pytest.raises(ValueError, match="optim"):
        training.load_from_session(session, report_missing="error")


def test_blocks_nest(session):
    states = [session.is_attached]
    with session:
        with session:
            states.append(session.is_attached)
        states.append(session.is_attached)
    assert [*states, session.is_attached] == [False, True, True, False]


def test_no_session_has_a_vocabulary_that_the_graph_cannot_be_built_for():
    with pytest.raises(GptmapError, match="vocab_size=132"):
        HostSession({**GPTJ, "vocab_size": 129}, tp=4)
    Path("app.yml").write_text(
        "release: {odd: {model: {layers: 2, hidden_size: 64, attention: {heads: 4, rotary_dim: 8}, "
        "embedding: {vocab_size: 133}}, execution: {tensor_parallel: 4}}}"
    )
    with pytest.warns(GptmapWarning, match="vocab_size to 136"):
        gptmap.to_ipu(weights(GPTJ), "out", config=GPTJ, app_config="app.yml", preset="odd")


def test_a_variables_shape_is_that_on_one_replica():
    session = HostSession(GPT2, tp=4)
    for own in (session, HostSession.from_arrays(session_arrays(session))):
        state = own.state.transformer
        assert state.decoder[0].attention.heads.qkv.weight.shape == (64, 48)
        assert state.decoder[0].attention.ln_1.weight.shape == (64,)
        assert state.embeddings.word.offset.shape == ()
