"""gptmap reads from a torch file what torch.load does."""

import argparse
import collections
import dataclasses
import enum
import pickle
import random
import subprocess
import sys
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gptmap import GptmapError
from gptmap.formats import torch_reader as torch_views
from gptmap.formats.inert_pickle import Placeholder
from gptmap.formats.stored import FileArray, as_stored
from gptmap.tensors.matrix import ArrayMatrix

from torch_files import (
    FORMS,
    assert_same,
    from_instructions,
    members_of,
    plain,
    read,
    save,
    tensor_instructions,
    tensors_in,
    values_of,
    zipped,
)

DTYPES = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool complex64 complex128".split()  # noqa: SIM905
KINDS = ("FloatStorage", "IntStorage")


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Settings:
    steps: int = 3


class Fields(dict):
    pass


class Items(list):
    pass


class Mode(enum.Enum):
    FIRST = 1
    SECOND = 2


class WithKeywords:
    def __getnewargs_ex__(self):
        return (), {"size": 1}


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))) * 50


def everything():
    base = noise(4, 6, 5)
    with_attribute = noise(3)
    parameter = torch.nn.Parameter(noise(2, 3))
    with_attribute.note = parameter.note = "kept aside"
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    adam = torch.optim.AdamW(model.parameters())
    model(noise(4, 3)).sum().backward()
    adam.step()
    numbers = [np.float64(0.1), np.float32(0.1), np.float16(2), np.int64(-(2**40)), np.uint8(200), np.bool_(True)]
    return {
        "dtypes": {name: noise(3, 4).to(getattr(torch, name)) for name in DTYPES},
        "transposed dtypes": [noise(3, 4).to(getattr(torch, name)).T for name in DTYPES],
        "stepped dtypes": [noise(3, 4).to(getattr(torch, name))[:, ::2] for name in DTYPES],
        "views": [base, base[1], base[2].T, base[:, 1:4, ::2], base.permute(2, 0, 1), base[1, 2, 3], base[:, :1, 2]],
        "repeats": [noise(3, 1).expand(2, 3, 4), noise(1)[0].expand(3), noise(9).unfold(0, 4, 2)],
        "flags": [noise(2, 3)._neg_view(), noise(3, 2).to(torch.complex64).mul(1 + 2j).conj()],
        "empty": [torch.empty(0), torch.empty(3, 0), torch.empty(0, 3), base[4:]],
        "wrapped": [torch.nn.Parameter(noise(5)), parameter, with_attribute, noise(2, 2).as_subclass(Tagged)],
        "model": model.state_dict(),
        "optimizer": adam.state_dict(),
        "random": [torch.get_rng_state(), random.Random(0).getstate(), np.random.PCG64(0).state],
        "numbers": [*numbers, 1e-5, -3, 2**70, True, None, "é的"],
        "containers": [
            base.shape,
            collections.defaultdict(list, a=[1]),
            collections.Counter([3, 3, 5]),
            {(1, "a"): ()},
        ],
    }


@pytest.mark.parametrize(("is_zip", "protocol"), FORMS)
def test_every_form_is_read_as_torch_loads_it(is_zip, protocol):
    path = save(everything(), is_zip, protocol)
    found = read(path)
    assert_same(found.content, torch.load(path, weights_only=False))
    assert found.placeholders == ()


def test_a_file_that_was_zipped_again():
    path = save(everything())
    assert_same(read(zipped(members_of(path), zipfile.ZIP_DEFLATED)).content, torch.load(path, weights_only=False))


@pytest.mark.parametrize("dtype", DTYPES)
def test_big_endian(dtype):
    tensor = noise(3, 4).to(getattr(torch, dtype))
    members = members_of(save([tensor, tensor.T, tensor[1:, ::2]]))
    unit = tensor.element_size() // (2 if tensor.is_complex() else 1)
    swapped = np.frombuffer(members["data/0"], f"u{unit}").byteswap().tobytes()
    found = read(zipped({**members, "byteorder": b"big", "data/0": swapped}))
    assert_same(found.content, [tensor, tensor.T, tensor[1:, ::2]])


def test_a_big_endian_number():
    number = pickle.dumps(np.float64(2.5), 3)[2:-1]
    swapped = number.replace(b"\1\0\0\0<", b"\1\0\0\0>").replace(np.float64(2.5).tobytes(), b"\x40\x04" + bytes(6))
    assert swapped != number
    assert read(from_instructions(swapped)).content == pickle.loads(b"\x80\3" + swapped + b".") == 2.5


@pytest.mark.skipif(not hasattr(torch, "uint16"), reason="this torch has no such dtypes")
@pytest.mark.parametrize("is_zip", [True, False])
def test_dtypes_on_untyped_storage(is_zip):
    unsigned = [noise(3, 4).abs().to(dtype)[1:].T for dtype in (torch.uint16, torch.uint32, torch.uint64)]
    found = read(save([noise(4).to(torch.float8_e4m3fn), unsigned], is_zip))
    assert_same(found.content[1], unsigned)
    assert found.placeholders == ("torch.float8_e4m3fn",)


def test_a_view_of_a_storage_as_the_oldest_files_have():
    storage = np.arange(4, dtype="<f4").tobytes()
    view = plain(("1", 1, 3))
    found = read(from_instructions(tensor_instructions(1, (2,), (1,), rest=view), storage=storage))
    assert found.content.read().tolist() == [2, 3]
    with pytest.raises(GptmapError, match="leaves its storage"):
        read(from_instructions(tensor_instructions(1, (2,), (1,), rest=plain(("1", 1, 2)))))
    with pytest.raises(GptmapError, match="leaves its storage"):
        read(from_instructions(tensor_instructions(0, (1,), (1,), rest=plain(("1", 2, 3)))))


def test_an_ordered_dict_as_python_2_saved_it():
    items = b"]" + b"](U\x02\xc3\xa9K\x01ea"
    assert read(from_instructions(b"ccollections\nOrderedDict\n", items, b"\x85R")).content == {"é": 1}


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_any_block_of_any_view(method, monkeypatch):
    monkeypatch.setattr(torch_views, "WINDOW_BYTES", 64)
    storage = torch.arange(1000.0)

    @settings(max_examples=150)
    @given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 40)), max_size=5), st.integers(0, 99), st.data())
    def check(axes, offset, data):
        view = storage.as_strided([size for size, _ in axes], [stride for _, stride in axes], offset)
        found = read(zipped(members_of(save(view)), method)).content
        rows, columns = (
            slice(*sorted(data.draw(st.tuples(st.integers(0, size), st.integers(0, size)))))
            for size in found.flat_shape
        )
        assert_same(found, view)
        assert np.array_equal(found.block(rows, columns), values_of(view).reshape(found.flat_shape)[rows, columns])

    check()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_thin_view_of_a_large_storage_takes_little_memory(method):
    storage = torch.zeros(2**11, 2**12)  # 32 MB
    storage[:, 5] = torch.arange(2**11)
    found = read(zipped(members_of(save(storage[:, 4:6])), method)).content
    tracemalloc.start()
    values = found.read()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(values, storage[:, 4:6])
    assert peak < 2**23


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[1::2, 3:]])
def test_views_as_matrices_in_several_blocks(view, dtype, monkeypatch):
    monkeypatch.setattr(torch_views, "TRANSPOSED_BLOCK_ELEMENTS", 100)
    monkeypatch.setattr("gptmap.formats.stored.BLOCK_ELEMENTS", 100)
    tensor = view(noise(60, 300).to(dtype))
    matrix = ArrayMatrix(read(save(tensor)).content)
    assert np.array_equal(matrix[2:, 1:9].read("float32"), values_of(tensor)[2:, 1:9])
    assert np.array_equal(matrix.T.read("float32"), values_of(tensor).T)


def test_tensors_are_named_by_their_paths():
    shared = noise(2, 3)
    found = list(tensors_in(read(save({"model": {"a.weight": shared, "b": shared}, "state": [{7: shared.T}]})).content))
    assert [tensor.name for tensor in found] == ["model.a.weight", "model.b", "state.0.7"]
    assert isinstance(found[0], FileArray)
    renamed = as_stored("other", found[0])
    assert renamed.name == "other"
    assert found[0].name == "model.a.weight"
    assert_same(renamed, shared)


@pytest.mark.parametrize(("is_zip", "protocol"), FORMS)
def test_other_objects_become_placeholders(is_zip, protocol):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates quantised tensors
        quantised = torch.quantize_per_tensor(noise(4), 1.0, 0, torch.qint8)
    objects = {
        "argparse.Namespace": argparse.Namespace(lr=0.1, inside=Settings(), tensor=noise(2)),
        f"{__name__}.Fields": Fields(a=1, b=noise(7)),
        f"{__name__}.Items": Items([1, 2]),
        f"{__name__}.Mode": Mode.FIRST,
        "builtins.set": {1, 2},
        "builtins.frozenset": frozenset([1]),
        "builtins.bytes": bytes(range(99)),
        "torch.device": torch.device("cpu"),
        "torch.float16": torch.float16,
        "torch.nn.modules.linear.Linear": torch.nn.Linear(2, 2),
        "torch._utils._rebuild_meta_tensor_no_storage": torch.nn.Parameter(torch.empty(2, device="meta")),
        "torch._utils._rebuild_sparse_tensor": noise(2, 2).to_sparse(),
        "torch._utils._rebuild_qtensor": quantised,
    }
    if protocol < 5:  # which names a private function of numpy instead
        objects["numpy.ndarray"] = np.random.RandomState(0).get_state()[1]
    if protocol > 3:
        objects[f"{__name__}.WithKeywords"] = WithKeywords()
    found = read(save({**objects, "weight": noise(3, 3)}, is_zip, protocol))
    assert_same(found.content.pop("weight"), noise(3, 3))
    assert [value.name for value in found.content.values() if type(value) is Placeholder] == list(objects)
    assert found.placeholders == tuple(sorted(objects))


def test_entries_under_objects_stay_apart():
    found = read(save({Mode.FIRST: noise(1), Mode.SECOND: noise(2), noise(3): noise(3)}))
    assert_same(list(found.content.values()), [noise(1), noise(2), noise(3)])
    assert found.placeholders == (f"{__name__}.Mode", "torch.Tensor")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_whole_model_is_a_placeholder_of_its_class(is_zip):
    assert read(save(torch.nn.Linear(2, 2), is_zip)).content.name == "torch.nn.modules.linear.Linear"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused():
    torch.jit.trace(torch.nn.Linear(2, 2), noise(2)).save("script.pt")
    with pytest.raises(GptmapError, match="TorchScript"):
        read("script.pt")


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[:2, ::2]])
def test_a_wrong_crc_is_found_when_values_are_read(view):
    path = save({"bad": view(noise(5, 4)), "good": noise(3)})
    content = bytearray(path.read_bytes())
    content[content.index(noise(5, 4).numpy().tobytes()) + 70] ^= 1
    path.write_bytes(content)
    found = read(path).content
    assert_same(found["good"], noise(3))
    for _ in range(2):
        with pytest.raises(GptmapError, match=r"saved\.pt.*CRC"):
            found["bad"].block(slice(0, 1), slice(0, 1))


def test_a_changed_pickle_fails_its_crc():
    path = save({"weight": noise(3)})
    path.write_bytes(path.read_bytes().replace(b"weight", b"height"))
    with pytest.raises(GptmapError, match="CRC"):
        read(path)


def without_crcs(path, count):
    parts = path.read_bytes().split(b"PK\1\2")
    parts[1 : count + 1] = [entry[:12] + bytes(4) + entry[16:] for entry in parts[1 : count + 1]]
    Path("zeros.pt").write_bytes(b"PK\1\2".join(parts))
    return "zeros.pt"


def test_crcs_may_be_zero_only_if_all_are():
    path = save([noise(3), noise(4, 2)[::2]])
    assert_same(read(without_crcs(path, 99)).content, [noise(3), noise(4, 2)[::2]])
    with pytest.raises(GptmapError, match="CRC"):
        read(without_crcs(path, 1))


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="this torch always writes CRCs")
def test_torch_without_crcs():
    torch.serialization.set_crc32_options(False)
    try:
        path = save([noise(3)])
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(read(path).content, [noise(3)])


@pytest.mark.parametrize(
    ("fitting", "leaving"),
    [
        ((0, (4,), (1,)), (0, (5,), (1,))),
        ((3, (), ()), (4, (), ())),
        ((0, (2, 2), (1, 2)), (1, (2, 2), (1, 2))),
        ((0, (2, 9), (3, 0)), (0, (2, 9), (4, 0))),
        ((9, (0, 2**59 - 1), (1, 0)), (9, (1,), (1,))),
        ((0, (1, 2), (2**62, 2)), (0, (2, 2), (2**62, 2))),
    ],
)
def test_a_tensor_must_stay_in_its_storage(fitting, leaving):
    """Even where the member has more bytes than the storage."""
    assert read(from_instructions(tensor_instructions(*fitting), storage=bytes(99))).content.read().shape == fitting[1]
    with pytest.raises(GptmapError, match="leaves its storage"):
        read(from_instructions(tensor_instructions(*leaving), storage=bytes(99)))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: from_instructions(tensor_instructions(0, (1,), (1,)), storage=bytes(15)), "shorter than its storage"),
        (lambda: from_instructions(tensor_instructions(3, (2,), (-1,))), "no counts"),
        (lambda: from_instructions(tensor_instructions(-1, (2,), (1,))), "no counts"),
        (lambda: from_instructions(tensor_instructions(0, (2, 2), (1,))), "do not match"),
        (lambda: from_instructions(tensor_instructions(0, (1,), (1,), kind="Odd")), "unknown type torch.Odd"),
        (lambda: from_instructions(*(tensor_instructions(0, (), (), count=n) for n in (1, 2))), "in two ways"),
        (lambda: from_instructions(*(tensor_instructions(0, (), (), kind=kind) for kind in KINDS)), "in two ways"),
        (lambda: from_instructions(tensor_instructions(0, (), ()).replace(plain("0"), plain("0" * 257))), "wrongly"),
        (lambda: from_instructions(tensor_instructions(0, (0, 2**30, 2**29), (0, 0, 0))), "more elements"),
        (lambda: zipped({"data.pkl": members_of(save(noise(2)))["data.pkl"]}), "lacks the member data/0"),
        (lambda: zipped({**members_of(save(noise(2))), "byteorder": b"middle"}), "byte order"),
        (lambda: zipped(members_of(save(noise(2))), zipfile.ZIP_BZIP2), "another method"),
        (lambda: zipped({"config.json": b"{}"}), "neither a torch nor a safetensors file"),
    ],
)
def test_refusals(make, cause):
    with pytest.raises(GptmapError, match=cause):
        read(make())


def test_an_old_file_whose_storage_has_another_size():
    path = save(noise(2), is_zip=False)
    path.write_bytes(path.read_bytes()[:-16] + (3).to_bytes(8, "little") + bytes(12))
    with pytest.raises(GptmapError, match="storage's size"):
        read(path)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_file_that_changes_after_its_header_was_read(method):
    path = zipped(members_of(save([noise(4, 4), noise(4, 4)[::2]])), method)
    found = read(path).content
    path.write_bytes(path.read_bytes()[:300])
    for tensor in found:
        with pytest.raises(GptmapError, match="changed"):
            tensor.read()


def test_reading_and_writing_import_no_torch():
    script = (
        "import pathlib, sys; from gptmap.formats import source_file, torch_reader, torch_writer;"
        "values = torch_reader.read_torch(source_file.SourceFile(pathlib.Path('saved.pt'))).content.read();"
        "pathlib.Path('copy.pt').write_bytes(torch_writer.torch_bytes(values)); assert 'torch' not in sys.modules"
    )
    save(noise(2, 3).T)
    subprocess.run([sys.executable, "-c", script], check=True)
    assert torch.equal(torch.load("copy.pt"), noise(2, 3).T)
