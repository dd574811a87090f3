"""Sharded checkpoints: the samples that the real libraries wrote, random shardings, and each kind of damage."""

import json
import os
import pickle
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gptmap
from gptmap import GptmapError
from gptmap.formats.sharded import find_shards, read_shards
from gptmap.formats.sharded.grid import Box, tile_exactly
from gptmap.tensors.matrix import ArrayMatrix

from families import FAMILIES, GPTJ
from shard_writers import SETTINGS, STEP, write_deepspeed, write_distributed
from support import (
    DATA,
    GPTMAP,
    assert_refused,
    assert_same,
    cli,
    files,
    manifest,
    torch_weights,
    variables,
    write_config,
    write_model,
)

pytestmark = pytest.mark.any_stack
SAMPLES = sorted(archive.name.partition(".")[0] for archive in (DATA / "sharded").glob("*.tar.gz"))
MOMENTS = ("exp_avg", "exp_avg_sq")
FLOAT32 = {"tp": 2, "dtype": "float32", "patched_script": True, "sync": False}
RANK_1 = "global_step3/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"


def unpack(name):
    """Return a sample's checkpoint, with the config in it, and the arrays that the library itself gathered."""
    shutil.unpack_archive(DATA / "sharded" / f"{name}.tar.gz", name)
    shutil.copy(Path(name, "config.json"), Path(name, "checkpoint"))
    return Path(name, "checkpoint"), dict(np.load(Path(name, "expected.npz")))


def adam_for(weights):
    return {name: {"exp_avg": tensor * 2, "exp_avg_sq": tensor**2} for name, tensor in weights.items()}


def write(kind, config=GPTJ, ranks=3, scale=1, folder="run"):
    weights = {name: tensor * scale for name, tensor in torch_weights(config).items()}
    if kind == "distributed":
        write_distributed(folder, weights, ranks, adam_for(weights))
    else:
        write_deepspeed(folder, weights, ranks, int(kind[-1]), adam_for(weights))
    return write_config(Path(folder), config)


def edit_torch(file, change):
    content = torch.load(file, weights_only=False)
    change(content)
    torch.save(content, file)


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_converts_as_its_gathered_weights_and_moments_do(name):
    checkpoint, expected = unpack(name)
    weights = {key: values for key, values in expected.items() if "/" not in key and key != "step"}
    plain = write_model(Path("plain"), json.loads((checkpoint / "config.json").read_text()), weights)
    optimizer = None
    if "step" in expected and "frozen" not in name:
        names = [key for key in weights if key != "lm_head.weight" or "gptj" in name]
        state = {
            key: {"step": expected["step"], **{kind: expected[f"{kind}/{key}"] for kind in MOMENTS}} for key in names
        }
        optimizer = {"state": state, "param_groups": [{**SETTINGS, "params": names}]}
    wanted = gptmap.to_ipu(plain, "wanted", optimizer=optimizer, **FLOAT32).path
    found = gptmap.to_ipu(checkpoint, "found", optimizer=optimizer and checkpoint, **FLOAT32).path
    assert_same(variables(found), variables(wanted))
    if optimizer:
        assert manifest(found)["optimizer"]["step"] == 3
        assert manifest(found)["optimizer"]["groups"][0]["betas"] == [0.9, 0.999]


@settings(max_examples=25)
@given(st.sampled_from(["distributed", 1, 3]), st.integers(1, 9), st.integers(0, 2**30))
def test_any_block_of_any_sharding_has_the_right_values(tmp_path_factory, kind, ranks, seed):
    draw = random.Random(seed)
    shapes = [(draw.randint(1, 12), draw.randint(1, 12)) for _ in range(4)] + [(draw.randint(1, 12),) for _ in range(3)]
    weights = {f"w{n}": 1000.0 * n + torch.arange(np.prod(shape)).reshape(shape) for n, shape in enumerate(shapes)}
    folder = tmp_path_factory.mktemp("sharded") / "run"
    if kind == "distributed":

        def cuts(shape):
            return [sorted({0, size, *draw.choices(range(size), k=draw.randint(0, 3))}) for size in shape]

        write_distributed(folder, weights, ranks, adam_for(weights), cuts)
    else:
        write_deepspeed(folder, weights, ranks, kind, adam_for(weights), buffers=draw.randint(1, 3))
    shards = read_shards(*find_shards(folder))
    (found,) = shards.state_dict().values()
    state = shards.optimizer()["state"]
    for name, tensor in weights.items():
        for array, values in ((found[name], tensor), (state[name]["exp_avg_sq"], tensor**2)):
            np.testing.assert_array_equal(array.read(), values)
            block = tuple(slice(*sorted(draw.sample(range(size + 1), 2))) for size in array.flat_shape)
            np.testing.assert_array_equal(
                ArrayMatrix(array)[block].T.read("float32"), values.reshape(array.flat_shape)[block].T
            )


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 2, *[st.integers(1, 3)] * 2), max_size=5))
@settings(max_examples=400)
def test_tiling_is_judged_as_counting_would_judge_it(rectangles):
    counts = np.zeros((5, 5), int)
    for top, left, height, width in rectangles:
        counts[top : top + height, left : left + width] += 1
    # Fill the gaps with single cells, so that many cases do tile.
    boxes = [Box(own[:2], own[2:]) for own in rectangles] + [
        Box(cell, (1, 1)) for cell in zip(*np.nonzero(counts[:4, :4] == 0))
    ]
    assert tile_exactly(boxes, (4, 4)) == (counts.max() <= 1 and counts.sum() == counts[:4, :4].sum())
    assert not tile_exactly(boxes[1:], (4, 4)) or counts.max() > 1 or counts.sum() > counts[:4, :4].sum()


@pytest.mark.parametrize("kind", ["distributed", "stage2", "stage3"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_converts_from_shards(kind, family):
    config = FAMILIES[family]
    plain = gptmap.to_ipu(write_model(Path("plain"), config), "wanted", tp=2, sync=False).path
    assert files(gptmap.to_ipu(write(kind, config), "found", tp=2, sync=False).path) == files(plain)


@pytest.mark.parametrize("kind", ["distributed", "stage3"])
def test_the_commands_that_take_a_model_take_shards(kind, gptj):
    run = write(kind)
    assert gptmap.inspect(run).has_optimizer
    assert gptmap.plan(run).degrees == gptmap.plan(gptj).degrees
    assert gptmap.diff(run, gptj).equal
    session = gptmap.HostSession(gptj, tp=2, optimizer=True)
    gptmap.load_into(session, run, optimizer=run)
    assert gptmap.verify(session, run, optimizer=run).passed


def test_mpi_ranks_share_a_sharded_source():
    run = write("stage2")
    mpiexec = shutil.which("mpiexec", path=f"{Path(GPTMAP[0]).parent}:{os.environ['PATH']}")
    subprocess.run([mpiexec, "-n", "2", *GPTMAP, "to-ipu", run, "shared", "--tp", "2", "--mpi"], check=True)
    assert files(Path("shared")) == files(gptmap.to_ipu(run, "alone", tp=2).path)


def test_a_run_resumes_unless_a_shard_has_changed():
    run = write("distributed")

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    for out in ("first", "second"):
        with pytest.raises(KeyboardInterrupt):
            gptmap.to_ipu(run, out, tp=2, progress=interrupt, jobs=1)
    assert files(gptmap.to_ipu(run, "first", tp=2, resume=True).path) == files(gptmap.to_ipu(run, "whole", tp=2).path)
    os.utime(run / "__1_0.distcp", (0, 0))
    with pytest.raises(GptmapError, match="Cannot resume"):
        gptmap.to_ipu(run, "second", tp=2, resume=True)


@pytest.mark.parametrize("kind", ["distributed", "stage3"])
def test_more_ranks_than_open_files_convert_without_torch(kind):
    run = write(kind, {**GPTJ, "n_layer": 1}, ranks=40)
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24)); sys.modules['torch'] = None; "
        "import gptmap; gptmap.to_ipu('run', 'out', tp=2, optimizer='run', jobs=2)"
    )
    subprocess.run([GPTMAP[0], "-c", script], check=True)
    assert gptmap.diff("out", run).equal


def test_masters_win_over_a_trainers_rounded_copy_which_is_used_if_there_are_no_shards():
    checkpoint, expected = unpack("ds-zero2-trainer-gpt2-r2")
    name = "transformer.h.0.mlp.c_fc.weight"

    def converted(source):
        return np.asarray(gptmap.to_state_dict(gptmap.to_ipu(source, "out", overwrite=True, **FLOAT32).path)[name])

    np.testing.assert_array_equal(converted(checkpoint), expected[name])
    np.testing.assert_array_equal(converted(checkpoint / "global_step3"), expected[name])
    rounded = torch.tensor(expected[name]).bfloat16().float()
    np.testing.assert_array_equal(converted(checkpoint / "model.safetensors"), rounded)
    (checkpoint / RANK_1).unlink()
    assert_refused(
        "to-ipu", checkpoint, "--tp", 2, saying=["rank_1_mp", "is missing", f"{checkpoint}/model.safetensors"]
    )
    shutil.rmtree(checkpoint / "global_step3")
    np.testing.assert_array_equal(converted(checkpoint), rounded)


def test_a_tie_that_an_old_release_does_not_record_gets_the_master_too():
    checkpoint, expected = unpack("ds015-zero2-gpt2-r3")
    edit_torch(checkpoint / "global_step3/mp_rank_00_model_states.pt", lambda content: content.pop("shared_params"))
    head = read_shards(*find_shards(checkpoint)).state_dict()["module"]["lm_head.weight"]
    np.testing.assert_array_equal(head.read(), expected["transformer.wte.weight"])


def test_fused_adam_may_count_the_steps_of_a_group():
    def move_steps(content):
        adam = content["optimizer_state_dict"]["base_optimizer_state"]
        for state, group in zip(adam["state"].values(), adam["param_groups"]):
            group["step"] = int(state.pop("step"))

    run = write("stage2")
    for file in run.glob("*/*optim_states.pt"):
        edit_torch(file, move_steps)
    assert manifest(gptmap.to_ipu(run, "out", optimizer=run, tp=2).path)["optimizer"]["step"] == STEP


def test_frozen_weights_have_no_state_to_carry():
    checkpoint, _ = unpack("ds-zero3-frozen-gpt2-r3")
    assert_refused("to-ipu", checkpoint, "--tp", 2, "--optimizer", checkpoint, saying="frozen")


def test_like_cannot_write_shards():
    run = write("stage2")
    checkpoint = gptmap.to_ipu(run, "out", tp=2, optimizer=run).path
    assert_refused("to-hf", checkpoint, "--like", run, saying="gptmap to-hf --optimizer")
    assert cli("to-hf", checkpoint, "back", "--optimizer").status == 0


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-100])


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[content.index(torch_weights(GPTJ)["lm_head.weight"][66, 8:12].numpy().tobytes())] ^= 1
    file.write_bytes(content)


def first_chunks(metadata):
    return metadata.state_dict_metadata["model.lm_head.weight"].chunks


def first_place(metadata):
    return next(iter(metadata.storage_data.values()))


def swap_two_places(metadata):
    first, *_, last = (index for index in metadata.storage_data if index.fqn.endswith("model.transformer.ln_f.bias"))
    places = metadata.storage_data
    places[first], places[last] = places[last], places[first]


DISTRIBUTED_DAMAGE = {
    "missing rank": (lambda run: (run / "__1_0.distcp").unlink(), "__1_0.distcp is missing"),
    "missing metadata": (lambda run: (run / ".metadata").unlink(), ".metadata is missing"),
    "cut file": (lambda run: cut_short(run / "__2_0.distcp"), "__2_0.distcp has"),
    "cut metadata": (lambda run: cut_short(run / ".metadata"), ".metadata is truncated"),
    "flipped bit": (lambda run: flip_a_bit(run / "__1_0.distcp"), "__1_0.distcp is truncated or corrupt (bad CRC"),
    "repeated rank": (lambda run: shutil.copy(run / "__1_0.distcp", run / "__2_0.distcp"), "__2_0.distcp"),
    "further rank": (lambda run: shutil.copy(run / "__1_0.distcp", run / "__3_0.distcp"), "__3_0.distcp is not named"),
    "gap": (lambda run: edit_metadata(run, lambda own: first_chunks(own).pop()), "overlap or leave a gap"),
    "overlap": (
        lambda run: edit_metadata(run, lambda own: setattr(first_chunks(own)[-1], "sizes", torch.Size([45, 64]))),
        "overlap or leave a gap",
    ),
    "unplaced chunk": (lambda run: edit_metadata(run, lambda own: own.storage_data.popitem()), "does not say where"),
    "another chunk": (lambda run: edit_metadata(run, swap_two_places), "does not hold the chunk"),
    "outside path": (
        lambda run: edit_metadata(run, lambda own: setattr(first_place(own), "relative_path", "../config.json")),
        "not a file of its folder",
    ),
    "compression": (
        lambda run: edit_metadata(run, lambda own: setattr(first_place(own), "transform_descriptors", ["zstd/1"])),
        "compressed or encrypted",
    ),
    "metadata of each rank": (lambda run: (run / "__0.metadata").touch(), "only one rank"),
    "Megatron": (lambda run: (run / "common.pt").touch(), "Megatron"),
}


@pytest.mark.parametrize("damage", DISTRIBUTED_DAMAGE)
def test_a_damaged_distributed_checkpoint_is_refused(damage):
    run = write("distributed")
    spoil, saying = DISTRIBUTED_DAMAGE[damage]
    spoil(run)
    assert_refused("to-ipu", run, "--tp", 2, saying=saying)


def test_a_repeated_rank_of_the_same_length_is_refused():
    run = write("distributed", ranks=4)
    assert (run / "__1_0.distcp").stat().st_size == (run / "__2_0.distcp").stat().st_size
    shutil.copy(run / "__1_0.distcp", run / "__2_0.distcp")
    assert_refused("to-ipu", run, "--tp", 2, saying="is a copy of")


def adam_in(content):
    saved = content["optimizer_state_dict"]
    return saved.get("base_optimizer_state") or saved["optimizer_state_dict"]


def model_file(run):
    return min(run.glob("*/*model_states.pt"))


def shorten_masters(content):
    saved = content["optimizer_state_dict"]
    masters = saved.get("fp32_flat_groups") or saved["single_partition_of_fp32_groups"]
    masters[0] = masters[0][:-8].clone()
    adam_in(content)["state"].clear()


def take_rank_from(other):
    return lambda run, kind: shutil.copy(write(kind, folder="other", **other) / RANK_1, run / RANK_1)


DEEPSPEED_DAMAGE = {
    "missing rank": (lambda run, kind: (run / RANK_1).unlink(), f"{RANK_1} is missing"),
    "missing last rank": (lambda run, kind: (run / RANK_1.replace("_1_", "_2_")).unlink(), "pp_rank_2_mp"),
    "missing model file": (lambda run, kind: model_file(run).unlink(), "model_states.pt is missing"),
    "rank under two names": (
        lambda run, kind: shutil.copy(run / RANK_1, run / RANK_1.replace("bf16_", "")),
        "same rank",
    ),
    "repeated rank": (lambda run, kind: shutil.copy(run / RANK_1.replace("_1_", "_0_"), run / RANK_1), "is a copy of"),
    "further rank": (lambda run, kind: shutil.copy(run / RANK_1, run / RANK_1.replace("_1_", "_3_")), "two saves"),
    "cut file": (lambda run, kind: cut_short(run / RANK_1), f"{RANK_1} is truncated"),
    "another rank count": (take_rank_from({"ranks": 2}), "laid out otherwise"),
    "short buffer": (lambda run, kind: edit_torch(run / RANK_1, shorten_masters), "laid out otherwise"),
    "unequal steps": (
        lambda run, kind: edit_torch(run / RANK_1, lambda own: adam_in(own)["state"][0].update(step=4)),
        f"{RANK_1} is at step",
    ),
    "another model": (
        lambda run, kind: edit_torch(model_file(run), lambda own: own["param_shapes"][0].popitem()),
        "do not fill the buffers",
    ),
    "not DeepSpeed's": (lambda run, kind: torch.save({"optimizer_state_dict": 1}, run / RANK_1), "not as DeepSpeed"),
    "stale latest": (lambda run, kind: (run / "latest").write_text("global_step9"), "names global_step9"),
    "pipeline": (lambda run, kind: (run / "global_step3/layer_01-model_states.pt").touch(), "a pipeline"),
    "experts": (
        lambda run, kind: (run / "global_step3/layer_0_expert_0_mp_rank_00_model_states.pt").touch(),
        "experts",
    ),
    "model parallelism": (
        lambda run, kind: (run / "global_step3/mp_rank_01_model_states.pt").touch(),
        "model-parallel",
    ),
}


@pytest.mark.parametrize("kind", ["stage2", "stage3"])
@pytest.mark.parametrize("damage", DEEPSPEED_DAMAGE)
def test_a_damaged_deepspeed_checkpoint_is_refused(damage, kind):
    run = write(kind)
    spoil, saying = DEEPSPEED_DAMAGE[damage]
    spoil(run, kind)
    assert_refused("to-ipu", run, "--tp", 2, saying=saying)


def test_below_stage_3_a_rank_of_another_run_does_not_round_to_the_module():
    run = write("stage2")
    take_rank_from({"scale": 1.01})(run, "stage2")
    assert_refused("to-ipu", run, "--tp", 2, saying=f"{RANK_1} does not round")


def test_a_flipped_bit_in_a_flat_buffer_is_refused():
    run = write("stage3")
    flip_a_bit(run / RANK_1)
    assert_refused("to-ipu", run, "--tp", 2, saying="bad CRC")


def test_an_elastic_checkpoint_is_refused():
    run = write("stage2")
    edit_torch(run / RANK_1, lambda own: own["optimizer_state_dict"].update(base_optimizer_state=[{}]))
    assert_refused("to-ipu", run, "--tp", 2, saying="elastic")


@pytest.mark.parametrize(
    ("rank", "saying"), [(1, "shard-00001-model-*.safetensors is missing"), (2, "probably missing")]
)
def test_sharded_safetensors_need_every_rank(rank, saying):
    checkpoint, _ = unpack("dcp-hfwriter-gptj-r2")
    next(checkpoint.glob(f"shard-0000{rank}-*")).unlink()
    assert_refused("to-ipu", checkpoint, "--tp", 2, saying=saying)


def test_sharded_safetensors_must_not_overlap():
    checkpoint, _ = unpack("dcp-hfwriter-gptj-r2")
    first = min(checkpoint.glob("shard-*"))
    (checkpoint / first.name.replace("shard-00001", "shard-00003")).write_bytes(first.read_bytes()[:-4] + bytes(4))
    assert_refused("to-ipu", checkpoint, "--tp", 2, saying="overlap")


@pytest.mark.every_stack
def test_torch_itself_reads_a_distributed_checkpoint_for_verify(monkeypatch):
    run = write("distributed")
    result = gptmap.verify(gptmap.to_ipu(run, "right", tp=2, optimizer=run).path, run, optimizer=run)
    assert result.passed
    assert not any("could not read" in note or "own reader" in note for note in result.notes)

    def misplace(box, whole, load, place=Box.as_chunk):
        offsets = (whole.shape[0] - box.offsets[0] - box.sizes[0], *box.offsets[1:]) if whole.shape else ()
        return place(Box(offsets, box.sizes), whole, load)

    monkeypatch.setattr(Box, "as_chunk", misplace)
    assert not gptmap.verify(gptmap.to_ipu(run, "wrong", tp=2).path, run).passed


def test_verify_says_that_torch_cannot_read_deepspeed():
    run = write("stage2")
    result = gptmap.verify(gptmap.to_ipu(run, "out", tp=2).path, run)
    assert result.passed
    assert any("torch could not read" in note for note in result.notes)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.every_stack
def test_metadata_that_names_other_code_is_never_given_to_torch():
    run = write("distributed")
    edit_metadata(run, lambda own: own.planner_data.update(extra=Trap()))
    result = gptmap.verify(gptmap.to_ipu(run, "out", tp=2).path, run)
    assert result.passed
    assert any("classes that torch would run" in note for note in result.notes)
    assert not Path("sprung").exists()


@pytest.mark.every_stack
def test_a_chunk_that_names_other_code_is_never_given_to_torch(gptj, monkeypatch):
    save = torch.save
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", lambda value, file: save([value, Trap()], file))
        run = write("distributed")
    with pytest.raises(GptmapError, match="mkdir, and not only a tensor"):
        gptmap.verify(gptmap.to_ipu(gptj, "out", tp=2).path, run)
    assert not Path("sprung").exists()
