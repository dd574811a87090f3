from dataclasses import dataclass

import pytest

from gptmap.kinds import checked_arguments, options_of


@dataclass
class Degrees:
    tp: int = 1


def test_an_argument_reaches_the_dataclass_that_has_its_name():
    arguments = checked_arguments({"source": "gpt2", "tp": 4}, Degrees, own="source")
    assert options_of(Degrees, arguments) == Degrees(tp=4)


def test_an_argument_that_nothing_takes_raises():
    with pytest.raises(TypeError, match="Nothing takes the arguments tp2"):
        checked_arguments({"source": "gpt2", "tp": 4, "tp2": 2}, Degrees, own="source")
