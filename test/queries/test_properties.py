"""DeviceProperties, and seeded property tests of slugs, identifiers and device arguments."""

import dataclasses
import json
import pickle
import re
import uuid

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_accel_ext as accel
from helpers import add_plugin

CPU = torch.device("cpu")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def test_it_is_a_frozen_value():
    first = accel.DeviceProperties(torch.device("cuda", 1), "A", uuid.UUID(int=7), total_memory=1)
    second = pickle.loads(pickle.dumps(first))
    assert (second, hash(second)) == (first, hash(first))
    assert first != dataclasses.replace(first, name="B")
    assert json.loads(json.dumps(first.to_dict()))["uuid"] == str(uuid.UUID(int=7))
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.name = "B"


@pytest.mark.parametrize(
    "wrong",
    [
        {"device": "cpu"},
        {"name": None},
        {"uuid": "0" * 32},
        {"total_memory": True},
        {"capability": [8, 9]},
        {"capability": (8,)},
        {"capability": (8, 9.0)},
        {"is_integrated": 1},
        {"reported_dtypes": ("float16", True)},
        {"reported_dtypes": (("float16", 1),)},
    ],
)
def test_a_field_of_the_wrong_type(wrong):
    with pytest.raises(TypeError, match=f"DeviceProperties.{next(iter(wrong))} must be"):
        accel.DeviceProperties(**{"device": CPU, "name": "A", **wrong})


def test_slugs_keep_names_apart_that_are_not_ascii():
    assert accel.DeviceProperties(CPU, "昇腾").slug != accel.DeviceProperties(CPU, "寒武").slug


@seeded
@given(st.text(max_size=300) | st.text("./-_ a", max_size=300), st.none() | st.text())
def test_a_slug_is_a_safe_file_name(name, architecture):
    slug = accel.DeviceProperties(CPU, name, architecture=architecture).slug
    assert re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", slug)


def offer(devices):
    if not hasattr(torch, "npu"):
        add_plugin("npu")
    accel.register_backend("npu", devices.__getitem__, count=devices.__len__)


@seeded
@given(st.lists(st.uuids(), min_size=1, max_size=6, unique=True), st.data())
def test_every_identifier_finds_its_device(uuids, data):
    offer(
        [
            accel.DeviceProperties(CPU, "A", u, f"GPU-{u}", f"0000:a{i}:00.0")
            for i, u in enumerate(uuids)
        ]
    )
    index = data.draw(st.integers(0, len(uuids) - 1))
    own = uuids[index]
    forms = [str(own), own.hex, f"GPU-{own}", f"0000:a{index}:00.0", f"00000000:a{index}:00.0"]
    text = "".join(data.draw(st.sampled_from([c.lower(), c.upper()])) for c in forms[own.int % 5])
    space = st.text(" \t\n", max_size=2)
    assert accel.find_device(data.draw(space) + text + data.draw(space)).index == index

    prefix = f"GPU-{own}"[: data.draw(st.integers(4, 8))]
    if sum(f"GPU-{u}".startswith(prefix) for u in uuids) == 1:
        assert accel.find_device(prefix).index == index
    else:
        with pytest.raises(ValueError, match=f"(?s)ambiguous.*{own}"):
            accel.find_device(prefix)


@seeded
@given(st.integers() | st.integers(-300, 600) | st.text() | st.from_regex(r"npu:?-?\d{0,3}\s?"))
def test_a_device_argument_gives_its_own_device_or_a_value_error(device):
    offer([accel.DeviceProperties(CPU, name) for name in "AB"])
    valid = {0: "A", 1: "B", "npu": "A", "npu:0": "A", "npu:1": "B"}
    if device in valid:
        assert accel.get_device_name(device) == valid[device]
    elif device not in ("cpu", "cuda"):
        with pytest.raises(ValueError, match=r"out of range|not a device|has no"):
            accel.get_device_name(device)
