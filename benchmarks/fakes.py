"""Times fake devices against the CPU, side by side, and checks the targets."""

import contextlib
import functools
import resource
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
from tabulate import tabulate

import torch_accel_ext as accel
from torch_accel_ext.testing import card, fake_devices

ROUNDS = 41
Row = tuple[str, str, str, bool]
Work = Callable[[str], Callable[[], object]]

ENTER = """
import gc, time, torch{more}
from torch_accel_ext.testing import card, fake_devices
gc.collect()  # Or the full collection that the imports have made due may fall into the time.
start = time.perf_counter()
with fake_devices([card("H100")] * 8, patch_torch=True):
    print(time.perf_counter() - start)
"""


def addition(device: str) -> Callable[[], object]:
    x = torch.ones(4, device=device)
    return lambda: x + x


def training(width: int, tokens: int, dropout: float, half: torch.dtype | None = None) -> Work:
    """Only the fake runs under autocast."""

    def prepare(device: str) -> Callable[[], object]:
        layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, batch_first=True)
        optimizer = torch.optim.AdamW(layer.to(device).parameters())
        batch = torch.rand(8, tokens, width, device=device)
        is_mixed = half and device != "cpu"

        def step() -> None:
            optimizer.zero_grad()
            with torch.autocast("cuda", half) if is_mixed else contextlib.nullcontext():
                loss = layer(batch).square().mean()
            loss.backward()
            optimizer.step()

        return step

    return prepare


def contest(what: str, work: Work, number: int, target: float) -> Row:
    cpu, fake = work("cpu"), work("cuda:1")
    rounds = [
        [timeit.timeit(f, number=number) / number for f in (cpu, fake)] for _ in range(ROUNDS)
    ]
    ratio = statistics.median(ours / theirs for theirs, ours in rounds)
    base = statistics.median(theirs for theirs, _ in rounds)
    result = f"{ratio:.2f} times the CPU's {base * 1e6:,.1f} µs"
    return what, result, f"at most {target} times", ratio <= target


def growth() -> Row:
    def mebibytes_after(steps: int) -> float:
        timeit.timeit(step, "import gc; gc.enable()", number=steps)
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20

    def step() -> None:
        (stream := torch.cuda.Stream(1)).wait_stream(current := torch.cuda.current_stream(1))
        with torch.cuda.stream(stream):
            train()
        current.wait_event(stream.record_event())

    train = training(8, 2, 0.1)("cuda:1")
    before, on_card = mebibytes_after(100), torch.cuda.memory_allocated(1)
    grown, on_card = mebibytes_after(10_000) - before, torch.cuda.memory_allocated(1) - on_card
    result = f"{grown:.1f} MiB more on the host, {on_card} bytes on the card"
    what = "10,000 small steps, each with a new stream and event"
    return what, result, "at most 2 MiB, and 0", grown <= 2 and on_card == 0


def entering(what: str, more: str) -> Row:
    command = [sys.executable, "-c", ENTER.format(more=more)]
    run = functools.partial(subprocess.check_output, command, cwd=Path(__file__).parent)
    seconds = statistics.median(float(run()) for _ in range(5))
    return what, f"{seconds:.2f} s", "at most 0.2 s", seconds <= 0.2


def main() -> int:
    if not accel.has_extension():
        sys.exit("This benchmark needs the compiled extension.")
    with fake_devices([card("H100")] * 2, patch_torch=True):
        rows = [
            growth(),  # First: it reads the process's peak, and leaves many streams in use.
            contest("`x + x` on four elements", addition, 5000, 1.7),
            contest("A transformer layer's training step", training(256, 128, 0.1), 1, 1.15),
            contest("The same without dropout", training(256, 128, 0), 1, 1.15),
        ]
        for half in (torch.bfloat16, torch.float16):
            for dropout in (0.1, 0):
                what = f"Under autocast to {half}, with a dropout of {dropout}"
                rows.append(contest(what, training(256, 128, dropout, half), 1, 1.3))
    rows.append(entering("A process's first block", ""))
    rows.append(entering("The same with dynamo imported", ", torch._dynamo"))
    print(f"torch {torch.__version__}, {accel.get_device_name('cpu')}\n")
    table = [(*row[:3], "yes" if row[3] else "NO") for row in rows]
    print(tabulate(table, ["what", "measured", "target", "met"], "github"))
    return 0 if all(row[3] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
