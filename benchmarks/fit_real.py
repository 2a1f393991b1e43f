"""usage: fit_real.py CARD [WORD...]

Runs each program on this machine's GPU, which must be idle, and under `fit` for CARD.
With words, it takes the programs whose command has one of them.
"""

import itertools
import json
import os
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

PROGRAMS = Path(__file__).resolve().parent.parent / "test/fit/programs"
MIB = 2**20
STEPS = 3
COMMANDS = [
    "convolutional.py resnet50 float32",
    "convolutional.py resnet50 bfloat16 last",
    "convolutional.py convnext_base bfloat16",
    "convolutional.py vgg16 float32",
    "convolutional.py efficientnet_b0 float16 tuned",
    "resnet.py",
    "llama.py",
    "gpt.py 8",
    "vit.py 16-mixed",
    "lightning_trainer.py",
    "gpt.py 32 fast compiled",
]
JOBS = {"resnet.py"}  # They are one rank of one, over NCCL.
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "NCCL_SOCKET_IFNAME": "lo"}
ONE_RANK |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


def run_here(program: str, *arguments: str) -> None:
    """Ends the process after the steps that `fit` sees, with a report like its own."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = itertools.count(1)

    def after_step(*_: object) -> None:
        if next(steps) == STEPS:
            free, total = torch.cuda.mem_get_info()
            report = {
                "peak_allocated": torch.cuda.max_memory_allocated(),
                "peak_reserved": torch.cuda.max_memory_reserved(),
                "allowance": {"all": total - free - torch.cuda.memory_reserved()},
            }
            Path("report.json").write_text(json.dumps(report))
            os._exit(0)

    register_optimizer_step_post_hook(after_step)
    sys.argv = [program, *arguments]
    runpy.run_path(program, run_name="__main__")


def report(runner: list[str], command: str, variables: dict[str, str]) -> dict[str, Any]:
    program, *arguments = command.split()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        words = [sys.executable, *runner, str(PROGRAMS / program), *arguments]
        env = {**os.environ, **variables}
        if subprocess.run(words, cwd=folder, env=env, stdout=log, stderr=log).returncode:
            log.seek(0)
            print(f"{command} failed:\n{log.read()[-3000:]}", file=sys.stderr)
            return {}
        return dict(json.loads(Path(folder, "report.json").read_text()))


def main(card: str, *words: str) -> bool:
    def fitted(command: str) -> dict[str, Any]:
        machine = f"1x{card}" if command in JOBS else card
        return report(
            ["-m", "torch_accel_ext", "fit", "--output=report.json", machine], command, {}
        )

    commands = [c for c in COMMANDS if not words or any(word in c for word in words)]
    is_whole = True
    print("MiB on the card, and by fit: reserved | allocated | outside torch's allocator")
    with ThreadPoolExecutor(4) as pool:
        for command, ours in [(c, pool.submit(fitted, c)) for c in commands]:
            real = report([__file__, "--here"], command, ONE_RANK if command in JOBS else {})
            is_whole &= bool(real and ours.result())
            rows = [
                (side["peak_reserved"], side["peak_allocated"], sum(side["allowance"].values()))
                for side in filter(None, (real, ours.result()))
            ]
            cells = (", ".join(f"{n / MIB:.0f}" for n in pair) for pair in zip(*rows, strict=True))
            print(f"{command}: {' | '.join(cells)}", flush=True)
    return is_whole


if __name__ == "__main__":
    if sys.argv[1] == "--here":
        run_here(*sys.argv[2:])
    else:
        sys.exit(not main(*sys.argv[1:]))
