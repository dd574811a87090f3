"""A run's saved state comes back exactly, and runs no code."""

import os
from pathlib import Path

import pytest
import torch

from gptmap import GptmapError
from gptmap.training import load_epoch_checkpoint


def parts(dtype):
    model = torch.nn.Linear(3, 2).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 2])


def train(model, optimizer, scheduler):
    optimizer.zero_grad()
    model(torch.ones(3, dtype=model.weight.dtype)).square().sum().backward()
    optimizer.step()
    scheduler.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_continues_exactly(dtype):
    first = parts(dtype)
    second = parts(dtype)
    train(*first)
    for name, part in zip(("student", "optimizer", "scheduler"), first):
        torch.save(part.state_dict(), f"latest_{name}.pt")
    load_epoch_checkpoint(".", *second)
    for run in (first, second, first, second):
        train(*run)
    assert torch.equal(first[0].weight, second[0].weight)
    assert first[2].state_dict() == second[2].state_dict()
    assert list(second[2].milestones.elements()) == [2, 2]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def test_an_object_in_a_state_is_refused():
    torch.save({"weight": MakesAFolder()}, "latest_student.pt")
    with pytest.raises(GptmapError, match=r"mkdir.*never runs"):
        load_epoch_checkpoint(".", torch.nn.Linear(3, 2))
    assert not Path("marker").exists()
