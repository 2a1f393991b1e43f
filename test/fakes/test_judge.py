"""The same calls on a fake and on torch's own CUDA code, over the empty runtime.

CI takes a fixed sample of the operators on one card. `nox -s sweep` takes all, on four.
"""

import os
import sys

import pytest

from helpers import ROOT, run

pytestmark = [pytest.mark.native, pytest.mark.cuda, pytest.mark.saving, pytest.mark.slow]
IS_WHOLE = "WHOLE_SWEEP" in os.environ
# Each operator on which a fake differs, with the reason.
KNOWN = {
    "laxer": {
        "matrix_exp": "Autocast reaches into its CUDA kernel, which then fails on its own tensors",
        "_batch_norm_with_update": "Only torch.export calls it, and there it has cuDNN's checks",
    },
    "stricter": {
        "bmm.triton_optimized": "A Triton kernel takes integers, for outer products alone",
        "nn.functional.pdist": "Its backward in half precision, which no recorded call reaches",
    },
    "dtype": {"trace": "Autocast reaches into its CUDA kernel, which is a sum"},
    "shape": {"_batch_norm_with_update": "Its last result is cuDNN's own scratch space"},
    "strides": {"native_dropout_backward": "Where the gradient's and the mask's layouts differ"},
    "waits": {"bernoulli": "With `out` on the CPU, the card's kernel copies its result there"},
}


@pytest.mark.parametrize("key", ["H100", *["T4", "A100-40GB", "B200"] * IS_WHOLE])
def test_a_fake_agrees_with_the_judge(key):
    sys.path.append(str(ROOT))
    from tools.judge import sides

    found = sides.sweep(key, 1 if IS_WHOLE else 7)
    print(f"{key}: {found.compared} calls. Set aside: {dict(found.artefacts)}")
    print({kind: sorted(ops) for kind, ops in found.differences.items()})
    unknown = {
        (kind, name): calls[0]
        for kind, ops in found.differences.items()
        for name, calls in ops.items()
        if name not in KNOWN.get(kind, ())
    }
    assert unknown == {}
    assert found.compared > max(50 * found.artefacts.total(), 20_000 if IS_WHOLE else 500)
    if IS_WHOLE and key == "H100":
        assert {kind: set(ops) for kind, ops in found.differences.items()} == {
            kind: set(ops) for kind, ops in KNOWN.items()
        }


@pytest.mark.whole
def test_a_card_that_computes_nothing_differs_in_its_specified_values_alone(tmp_path):
    judge, names = (sys.executable, "-m", "tools.judge"), ("exp", "randn")
    over_it = sys.executable, "-m", "torch_accel_ext._empty_runtime", "H100"
    run(*over_it, *judge, "real", file := tmp_path / "card.json.gz", *names, cwd=ROOT)
    lines = run(*judge, "sweep", "H100", *names, "--against", file, cwd=ROOT).stdout.splitlines()
    assert "unspecified" in lines[0]
    assert [line for line in lines[1:] if not line.startswith(" ")] == ["values: exp"]
