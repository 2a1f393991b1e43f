"""Other projects' GPU tests and trainers, unchanged, on fake cards beside a CPU wheel of torch.

CI runs a fixed eighth of ignite's tests. SUITE_SHARE=1 runs them all.
"""

import collections
import importlib.metadata
import json
import os
import shutil
import signal
import sys
import tarfile
from pathlib import Path

import pytest

from helpers import ROOT, run

pytestmark = pytest.mark.suites
HERE = ROOT / "test/fakes/suites"
# Each test that does not pass, by the end of its id.
EXCEPTIONS = {
    "accelerate": {
        "::test_setting_cpu_affinity": "It needs NVML",
        "_tied_weights_memory_with_nested_offload_cpu": "It fills the card: 79 GiB of host memory",
        "::test_load_checkpoint_and_dispatch_ddp": "It downloads a model",
        "::test_load_checkpoint_and_dispatch_fsdp2": "It downloads a model",
        "::test_load_checkpoint_and_dispatch_no_broadcast_from_rank0": "It downloads a model",
    },
    "pytorch-ignite": {
        "test_classification_report.py::test_distrib_nccl_gpu": "ignite skips it on any machine",
        "test_gpu_info.py::test_gpu_info_on_cuda": "It needs NVML",
        "test_inception_score.py::test_inception_score[cuda]": "It needs torchvision",
        "test_lr_finder.py::test_distrib_nccl_gpu": "It needs torchvision",
    },
}


def offline(*command, cwd=None, status=0, **env):
    """With only loopback, and only this environment's programs: ignite would ask Slurm's."""
    env |= {"HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1}
    script = f'ip link set lo up && PATH="$0" exec {shutil.which("env")} "$@"'
    namespace = "unshare", "-n", "sh", "-c", script, Path(sys.executable).parent
    return run(*namespace, *command, cwd=cwd, env=env, status=status, timeout=3000)


class Suite:
    def __init__(self, name, folder):
        """Fetches the source archive of the release that is installed."""
        self.name, self.folder = name, folder
        wanted = f"{name}=={importlib.metadata.version(name)}"
        pip = sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", name
        run(*pip, wanted, cwd=folder, env={"RES_OPTIONS": None})
        with tarfile.open(*folder.glob("*.tar.gz")) as archive:
            archive.extractall(folder, filter="data")
        (self.source,) = folder.glob("*/")
        self.pytest("", "--collect-only")

    def pytest(self, cards, *options, **env):
        results = self.folder / f"{cards}.json"
        path = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
        command = (
            "pytest",
            f"--fake-devices={cards}",
            "-pwanted",
            "-q",
            "--color=no",
            "--tb=short",
            "tests",
        )
        command += "--continue-on-collection-errors", "--timeout=300", *options
        env |= {"PYTHONPATH": path, "SUITE_RESULTS": results, "PYTEST_ADDOPTS": None}
        print(offline(*command, cwd=self.source, status=None, **env).stdout[-30000:])
        return json.loads(results.read_text())["outcomes"]

    def passes(self, cards, smaller, *options, share=1, **env):
        """How many pass, of the tests that the smaller machine skips. All others must be listed."""
        env |= {"SUITE_SMALLER": self.folder / f"{smaller}.json", "SUITE_SHARE": share}
        outcomes = self.pytest(cards, *options, **env)
        listed = {test for test in outcomes if test.endswith(tuple(EXCEPTIONS[self.name]))}
        print(self.name, cards, dict(collections.Counter(outcomes.values())))
        assert {test for test, outcome in outcomes.items() if outcome != "passed"} == listed
        return len(outcomes) - len(listed)


def test_accelerate(tmp_path):
    suite = Suite("accelerate", tmp_path)
    assert suite.passes("H100", "") == 38
    # One test fills its card. Those that need a download would only take time to fail.
    assert suite.passes("2xH100:2GiB", "H100", "-k", "not WithBroadcast") == 19


def test_ignite(tmp_path):
    signal.alarm(0)  # Each run has its own limit.
    suite, share = Suite("pytorch-ignite", tmp_path), int(os.environ.get("SUITE_SHARE", 8))
    assert suite.passes("H100", "", share=share) > 2500 / share
    assert suite.passes("2xH100", "H100") == 1
    ranks = "-mdistributed", "--dist=each", "--tx=2*popen"  # As its own CI does on two cards.
    assert suite.passes("2xH100", "", *ranks, share=share, WORLD_SIZE=2) > 0


@pytest.mark.parametrize("program", ["lightning_fit.py", "transformers_train.py"])
def test_a_trainer_gives_the_cpus_losses(program):
    def train(cards, *launcher):
        output = offline(*launcher, HERE / program, TORCH_ACCEL_EXT_FAKE_DEVICES=cards).stdout
        return json.loads(output.splitlines()[-1])

    *place, losses = train("", "python")
    assert (place, len(losses)) == (["cpu", 1], 4)
    assert losses == sorted(set(losses), reverse=True)
    expected = pytest.approx(losses, rel=1e-5)
    assert train("H100", "python") == ["cuda", 1, expected]
    assert train("2xH100", "python") == ["cuda", 2, expected]
    if program.startswith("transformers"):  # It takes DataParallel above, and DDP here.
        assert train("2xH100", "torchrun", "--nproc-per-node=gpu") == ["cuda", 2, expected]
