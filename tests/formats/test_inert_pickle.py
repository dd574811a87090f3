"""No pickle runs code, hangs gptmap or fills its memory."""

import copyreg
import os
import pickle
import struct
import sys
import tracemalloc
import zipfile
from pathlib import Path

import pytest
import torch

from gptmap import GptmapError, limits
from gptmap.formats.inert_pickle import Placeholder

from torch_files import FORMS, from_instructions, members_of, plain, read, save, zipped

MARK = "open('marker', 'w').close()"
MKDIR = b"cos\nmkdir\n"
MARKER = plain("marker")


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


class MarksOnState:
    def __init__(self):
        self.field = 1

    def __setstate__(self, state):
        Path("marker").touch()


@pytest.mark.parametrize(("is_zip", "protocol"), FORMS)
@pytest.mark.parametrize(
    "payload",
    [
        Calls(os.mkdir, ("marker",)),
        Calls(exec, (MARK,)),
        Calls(torch._tensor._rebuild_from_type_v2, (os.mkdir, torch.Tensor, ("marker",), {})),
        Calls(torch.storage._load_from_bytes, (pickle.dumps(Calls(os.mkdir, ("marker",))),)),
        MarksOnState(),
    ],
)
def test_what_a_file_names_is_never_run(payload, is_zip, protocol):
    path = save({"payload": payload, "weight": torch.ones(1)}, is_zip, protocol)
    found = read(path).content
    assert isinstance(found["payload"], Placeholder)
    assert found["weight"].read() == 1
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    "call", [MKDIR + MARKER + b"\x85R", b"(" + MARKER + b"ios\nmkdir\n", b"(" + MKDIR + MARKER + b"o"]
)
def test_every_way_of_calling_is_inert(call):
    assert read(from_instructions(call)).placeholders == ("os.mkdir",)
    assert not Path("marker").exists()
    pickle.loads(call + pickle.STOP)
    assert Path("marker").exists()  # so the payload is a real one


def test_what_a_file_names_is_never_imported(monkeypatch):
    Path("marking.py").write_text(f"{MARK}\nthing = 1")
    monkeypatch.syspath_prepend(Path.cwd())
    assert read(from_instructions(b"cmarking\nthing\n")).placeholders == ("marking.thing",)
    assert "marking" not in sys.modules
    assert not Path("marker").exists()


def test_the_registry_of_extensions_is_out_of_reach(monkeypatch):
    monkeypatch.setitem(copyreg._extension_cache, 200, os.mkdir)
    with pytest.raises(GptmapError, match="unsupported instruction"):
        read(from_instructions(pickle.EXT1, bytes([200]), MARKER, b"\x85R"))
    assert not Path("marker").exists()


def test_state_cannot_change_a_tensor():
    members = members_of(save(torch.arange(4.0)[:2]))
    state = plain({"offset": 2, "name": "other"}) + pickle.BUILD
    found = read(zipped({**members, "data.pkl": members["data.pkl"][:-1] + state + pickle.STOP}))
    assert found.content.read().tolist() == [0, 1]


def test_a_cycle_is_cut():
    ring = {"weight": torch.ones(1), "list": []}
    ring["list"].append(ring)
    found = read(save(ring))
    assert found.content["list"][0].name == "builtins.dict"
    assert found.placeholders == ("builtins.dict",)


def nested(depth):
    return from_instructions(pickle.NONE, pickle.TUPLE1 * depth)


def doubling(times):
    return pickle.NONE + (pickle.DUP + pickle.TUPLE2) * times


def test_the_limit_on_depth():
    assert str(read(nested(limits.NESTING)).content).count("(") == limits.NESTING
    for depth in (limits.NESTING + 1, 50_000):
        with pytest.raises(GptmapError, match=r"depth of nesting.*limit of 64"):
            read(nested(depth))


@pytest.mark.parametrize(
    ("limit", "needed", "content", "words"),
    [
        ("PICKLE_VALUES", 7, [[1, 2]] * 2, "number of values"),
        ("PICKLE_VALUES", 23, ["x" * 640] * 2, "number of values"),
        ("PICKLE_STEPS", 9, [1, 2, 3], "pickle instructions"),
        ("PICKLE_NAMES", 2, [Path, os.stat_result], "number of classes"),
        ("VARIABLES", 20, [torch.ones(1)] * 20, "number of tensors"),
    ],
)
def test_each_limit_from_both_sides(monkeypatch, limit, needed, content, words):
    path = save(content)
    monkeypatch.setattr(limits, limit, needed)
    assert len(read(path).content) == len(content)
    monkeypatch.setattr(limits, limit, needed - 1)
    with pytest.raises(GptmapError, match=words):
        read(path)


def test_the_limit_on_names():
    assert read(save({"x" * 4000: [torch.ones(1)] * 2000})).content
    with pytest.raises(GptmapError, match="length of all names"):
        read(save({"x" * 4000: [torch.ones(1)] * 2100}))


@pytest.mark.parametrize("is_zip", [True, False])
def test_the_limit_on_a_pickle(is_zip):
    assert read(save("x" * (limits.HEADER_BYTES - 1000), is_zip)).content
    with pytest.raises(GptmapError, match="limit of 8,388,608"):
        read(save("x" * limits.HEADER_BYTES, is_zip))


def test_sharing_cannot_multiply_values(monkeypatch):
    monkeypatch.setattr(limits, "PICKLE_VALUES", 1000)
    with pytest.raises(GptmapError, match="number of values"):
        read(from_instructions(doubling(60)))


@pytest.mark.parametrize("key", [doubling(200), pickle.NONE + pickle.TUPLE1 * 100_000, plain(2**64), plain("x" * 4097)])
def test_keys_that_are_costly_to_hash_become_placeholders(key):
    found = read(from_instructions(pickle.EMPTY_DICT, key, plain(1), pickle.SETITEM))
    assert [type(key) for key in found.content] == [Placeholder]
    assert read(from_instructions(pickle.MARK, key, pickle.FROZENSET)).placeholders == ("builtins.frozenset",)


@pytest.mark.parametrize("key", [lambda n: (n, n), lambda n: float("nan")])
def test_few_keys_can_share_a_hash(key):
    assert read(save({key(n): n for n in range(64)})).placeholders == ()
    found = read(save({key(n): n for n in range(66)})).content
    assert [type(key) is Placeholder for key in found] == [False] * 64 + [True] * 2


def test_huge_integers_become_placeholders():
    assert read(save([2**256 - 1])).content == [2**256 - 1]
    assert read(save([2**256])).placeholders == ("builtins.int",)
    with pytest.raises(GptmapError, match="overlong"):
        read(from_instructions(pickle.LONG, b"9" * 2000, b"\n"))


@pytest.mark.parametrize(
    "claim",
    [
        pickle.BYTEARRAY8 + struct.pack("<Q", 2**30),
        pickle.BINBYTES8 + struct.pack("<Q", 2**30),
        pickle.BINUNICODE + struct.pack("<L", 2**30),
        pickle.LONG4 + struct.pack("<L", 2**30),
        pickle.FRAME + struct.pack("<Q", 2**30) + b"\xff",
        pickle.NONE + pickle.LONG_BINPUT + struct.pack("<L", 2**27) + b"\xff",
        b"cbuiltins\nbytearray\n" + plain((2**30,)) + pickle.REDUCE + b"\xff",
    ],
)
def test_a_claimed_size_allocates_nothing(claim):
    path = from_instructions(claim)
    tracemalloc.start()
    try:
        with pytest.raises(GptmapError, match="corrupt"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_pickle_that_inflates_beyond_the_limit():
    with pytest.raises(GptmapError, match="header size"):
        read(zipped({"data.pkl": bytes(limits.HEADER_BYTES + 1)}, zipfile.ZIP_DEFLATED))
