"""The two encodings of a generator's state are stored in checkpoints, so they must stay as they are."""

import array
import random

import numpy
import pytest
import torch

from trainer_sidecar.training import rng


def draw_from_each():
    return random.random(), torch.rand(()).item(), numpy.random.random()


def test_the_global_state_is_stored_in_each_librarys_own_form_with_lists_for_arrays():
    state = rng.capture()
    assert state["python"] == random.getstate()
    assert state["torch"] == torch.get_rng_state().numpy().tobytes()
    assert state["numpy"]["state"]["key"] == numpy.random.get_state()[1].tolist()


def test_a_single_generators_state_is_stored_with_its_kind_and_packed():
    states, (version, words, gauss) = rng.capture_global(), random.getstate()
    assert states["python"] == ("python", (version, array.array("I", words).tobytes(), gauss))
    assert states["torch"] == ("torch", torch.get_rng_state().numpy().tobytes())
    assert states["numpy"][1]["state"]["key"] == ("<u4", numpy.random.get_state()[1].tobytes())


@pytest.mark.parametrize(("capture", "restore"), [(rng.capture, rng.restore), (rng.capture_global, rng.restore_global)])
def test_either_encoding_brings_the_same_numbers_back(capture, restore):
    state, drawn = capture(), draw_from_each()
    restore(state)
    assert draw_from_each() == drawn
