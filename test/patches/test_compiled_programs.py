"""Holds compiled programs to stock torch, and the names in them to eager code."""

import collections
import pickle

import pytest

import simulated_cuda
from helpers import ROOT, in_threads, run_python
from simulated_cuda import MACHINE
from tools.patch_series import debian

from . import programs, upstream

pytestmark = [pytest.mark.patches, pytest.mark.either_series]


@pytest.fixture(scope="module")
def runs(patched, tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    stock, names = simulated_cuda.variables(), ("eager", "aot_eager")
    ways = {
        "stock": (stock, "programs.constant", programs.BACKENDS),
        "patched": (patched.variables(), "programs.constant", programs.BACKENDS),
        "torch's name": (patched.variables(), "torch.accelerator.current_device_name", names),
        "our name": (stock, "__import__('torch_accel_ext').current_device_name", names),
    }

    def run(number):
        variables, ask, backends = list(ways.values())[number]
        code = f"""
            import pathlib, pickle, sys, torch
            sys.path.append("{ROOT}/test")
            from patches import programs

            found = programs.run_all({ask}, {backends})
            pathlib.Path("{folder}/{number}").write_bytes(pickle.dumps(found))
        """
        run_python(code, env=variables, cold=True)
        return pickle.loads((folder / str(number)).read_bytes())

    return dict(zip(ways, in_threads(run, len(ways), timeout=600), strict=True))


def pairs(chosen, backends=programs.BACKENDS):
    return [(program.__name__, backend) for program in chosen for backend in backends]


def test_a_program_without_set_stream_is_as_on_stock_torch(runs):
    for key in pairs(programs.WITHOUT_SET_STREAM):
        assert runs["patched"][key] == runs["stock"][key], key
    # Otherwise a context that the series created could not show.
    assert runs["stock"]["no_stream", "aot_eager"][0].contexts == []


def test_set_stream_acts_as_on_stock_torch_or_as_in_eager_code(runs):
    """Behind AOTAutograd, stock torch sets a stream only in a call that compiles."""
    for name, backend in pairs(programs.WITH_SET_STREAM):
        stock, patched = runs["stock"][name, backend], runs["patched"][name, backend]
        assert patched[0] == stock[0], (name, backend)
        for found, *allowed in zip(patched, stock, runs["stock"][name, None], strict=True):
            assert found in allowed, (name, backend)


def test_set_stream_changes_the_device_in_every_call_which_stock_torch_does_not(runs):
    def devices(way, *key):
        return [call.device for call in runs[way][key]]

    for name, backend in pairs(programs.SWITCHING):
        assert devices("patched", name, backend) == devices("stock", name, None), (name, backend)
    name = "set_stream_and_ask"
    assert devices("stock", name, "aot_eager") != devices("stock", name, None)


@pytest.mark.parametrize("way", ["torch's name", "our name"])
def test_a_compiled_name_is_the_eager_one(runs, way):
    def results(*key):
        return [call.results for call in runs[way][key]]

    assert results("set_stream_and_ask", None) == [(9, MACHINE[i].name) for _, i in programs.CALLS]
    chosen = set(programs.PROGRAMS) - set(programs.WRONG_ON_STOCK if way == "our name" else ())
    for name, backend in pairs(chosen, ("eager", "aot_eager")):
        assert results(name, backend) == results(name, None), (name, backend)


def test_asking_the_extension_undoes_no_set_stream_and_creates_no_context(runs):
    for name, backend in pairs(programs.PROGRAMS, ("eager", "aot_eager")):
        keys = ("our name", backend), ("stock", backend), ("stock", None)
        ours, stock, eager = ([call[1:] for call in runs[way][name, b]] for way, b in keys)
        assert ours[0] == stock[0], (name, backend)
        assert all(found in allowed for found, *allowed in zip(ours, stock, eager, strict=True))


@pytest.mark.backport
def test_dynamos_own_tests_give_the_same_on_two_fake_cards(patched, with_extension):
    def run(is_patched):
        env = {"TORCH_ACCEL_EXT_FAKE_DEVICES": "2xH100", "CI": None}
        env |= patched.variables([]) | with_extension if is_patched else {}

        def start(code):
            return run_python(f"import torch\n{code}", env=env, cold=True, status=None, timeout=800)

        check = f"assert hasattr(torch.accelerator, 'get_device_name') == {bool(is_patched)}\n"
        file = debian.tree() / "test/dynamo/test_ctx_manager.py"
        return upstream.outcomes(start, [file], prelude=check)

    stock, with_series = in_threads(run, 2, timeout=850)
    assert with_series == stock
    assert collections.Counter(stock.values()) == {"ok": 53, "expected failure": 2}
