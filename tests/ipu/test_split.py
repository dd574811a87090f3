"""From a model to a session's variables."""

import numpy as np
import pytest

import gptmap
from gptmap import GptmapError, HostSession

from families import BLOOM, GPT2
from support import session_arrays, weights


def test_an_unknown_kind_of_padding_is_refused():
    with pytest.raises(GptmapError, match="pad_rows"):
        gptmap.load_into(HostSession(GPT2, tp=2), weights(GPT2), config=GPT2, pad_rows="zeros")


def test_pieces_and_constants_are_written_into_a_session_that_holds_anything():
    blank = session_arrays(HostSession(BLOOM, tp=2, dtype="float32", sequence_length=3))
    tensors = weights(BLOOM)
    session = HostSession.from_arrays({name: np.full_like(array, 7) for name, array in blank.items()})
    gptmap.load_into(session, tensors, config=BLOOM)
    found = session_arrays(session)
    mask = "transformer.decoder.0.attention.causal_mask"
    halves = [found[f"transformer.embedding.weight_{half}"].reshape(128, 32) for half in (1, 2)]
    assert np.array_equal(np.hstack(halves), tensors["transformer.word_embeddings.weight"])
    assert np.array_equal(found[mask], np.triu(np.full((3, 3), -1e4), 1))


def test_a_fresh_optimizer_replaces_the_state_that_a_session_held():
    blank = session_arrays(HostSession(GPT2, tp=2, optimizer=True))
    session = HostSession.from_arrays({name: np.full_like(array, 7) for name, array in blank.items()})
    gptmap.load_into(session, weights(GPT2), config=GPT2, optimizer="fresh")
    assert {array.any() for name, array in session_arrays(session).items() if name.startswith("optim.")} == {False}
