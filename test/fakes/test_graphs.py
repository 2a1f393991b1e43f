"""CUDA graphs and their kin on fakes. A replay's expected values are those of eager code."""

import copy
import gc
import re

import pytest
import torch
from torch import nn

from torch_accel_ext.testing import RaceError, fake_devices

pytestmark = pytest.mark.native
on_a_card = fake_devices("H100", patch_torch=True)


def captured(function, **options):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), **options):
        result = function()
    return graph, result


def on_a_side_stream(function):
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        result = function()
    torch.cuda.current_stream().wait_stream(side)
    return result


@on_a_card
def test_a_capture_does_no_work_and_a_replay_uses_the_same_memory():
    x, factor = torch.ones(3, device="cuda"), [2]
    graph, y = captured(lambda: (x.add_(1) * factor[0])[1:])
    assert x.tolist() == [1, 1, 1]
    factor[0] = 100  # The graph has the number itself.
    graph.replay()
    assert (x.tolist(), y.tolist()) == ([2, 2, 2], [4, 4])
    x.copy_(torch.tensor([0.0, 1, 2]))
    graph.replay()
    assert y.tolist() == [4, 6]


@on_a_card
def test_a_replay_keeps_the_captures_default_dtype():
    ones = torch.ones(4, dtype=torch.int64, device="cuda")
    torch.set_default_dtype(torch.half)
    graph, halves = captured(lambda: ones * 0.5)
    torch.set_default_dtype(torch.float32)
    graph.replay()
    assert (halves.tolist(), torch.get_default_dtype()) == ([0.5] * 4, torch.float32)


@on_a_card
def test_a_capture_reads_no_values_and_a_replay_does():
    table, ids = torch.eye(3, device="cuda"), torch.full([1], 99, device="cuda")
    graph, drawn = captured(lambda: (table[ids] - (ids > 2) * 2).multinomial(1))
    ids.fill_(2), graph.replay()
    assert drawn.item() == 2
    ids.fill_(3)
    with pytest.raises(RuntimeError, match="device-side assert"):
        graph.replay()


@on_a_card
def test_a_replay_draws_the_numbers_that_eager_code_would():
    def draw():
        return torch.rand(4, device="cuda") + nn.functional.dropout(torch.ones(4, device="cuda"))

    torch.manual_seed(0)
    expected = [draw().tolist() for _ in range(3)]
    torch.manual_seed(0)
    graph, out = captured(draw)
    found = [(graph.replay(), out.tolist())[1] for _ in range(2)]
    assert [*found, draw().tolist()] == expected
    assert expected[0] != expected[1]


def joins_nothing(x):
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x + 1


REFUSED = {
    "item": (lambda x: x[0].item(), "not permitted when stream is capturing"),
    "a mask": (lambda x: x[x > 0], "not permitted when stream is capturing"),
    "synchronize": (lambda x: torch.cuda.synchronize(), "not permitted when stream is capturing"),
    "an upload": (lambda x: torch.ones(1).cuda(), "stream is capturing|unless the CPU tensor is"),
    "other shapes": (lambda x: x + x[:2], "must match the size"),
    "an event": (lambda x: torch.cuda.current_stream().record_event().query(), "last recorded"),
    "an idle stream outside": (
        lambda x: torch.cuda.current_stream().wait_stream(torch.cuda.default_stream()),
        "dependency created on uncaptured work",
    ),
    "a stream that does not come back": (joins_nothing, "unjoined work"),
}


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("what", REFUSED)
@on_a_card
def test_what_a_capture_refuses(what):
    x, (function, words) = torch.ones(3, device="cuda"), REFUSED[what]
    with pytest.raises(RuntimeError) as caught:
        captured(lambda: function(x))
    assert re.search(words, str(caught.value.__context__ or caught.value))
    assert not torch.cuda.is_current_stream_capturing()


@on_a_card
def test_a_capture_belongs_to_its_stream_and_those_that_join_it():
    x, apart = torch.ones(1, device="cuda"), torch.zeros(1, device="cuda")

    def step():
        with torch.cuda.stream(torch.cuda.Stream()):
            assert not torch.cuda.is_current_stream_capturing()
            apart.add_(1)
        return on_a_side_stream(lambda: x * 3) + 1

    graph, y = captured(step)
    graph.replay(), graph.replay(), torch.cuda.synchronize()
    assert (y.item(), apart.item()) == (4, 1)


@on_a_card
def test_a_replay_that_reads_a_freed_input():
    inputs = [torch.ones(1024, device="cuda")]
    graph, y = captured(lambda: inputs[0].sum())
    graph.replay()
    before = torch.cuda.memory_allocated()
    inputs[0] = None
    assert (y.item(), before - torch.cuda.memory_allocated()) == (1024, 4096)
    with pytest.raises(
        RaceError, match=r"freed since the capture\.\nThe capture began at .*graphs"
    ):
        graph.replay()


@on_a_card
def test_a_replay_takes_part_in_the_order():
    x = torch.ones(4, device="cuda")
    graph, y = captured(lambda: x + 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.replay()
    with pytest.raises(RaceError):
        y.sum()


@pytest.mark.parametrize("shares", [False, True])
@on_a_card
def test_graphs_that_share_a_pool_overwrite_each_others_outputs(shares):
    x = torch.ones(4, device="cuda")
    first, _ = captured(lambda: (x * 2).sum())
    second, y = captured(lambda: x * 5, pool=first.pool() if shares else None)
    second.replay(), first.replay()
    assert y.tolist() == [2 if shares else 5] * 4
    first = second = x = y = _ = None
    gc.collect()
    assert torch.cuda.memory_allocated() == 0


@on_a_card
def test_a_replay_copies_from_and_to_pinned_memory():
    given, taken = torch.ones(2).pin_memory(), torch.zeros(2).pin_memory()
    graph, _ = captured(lambda: taken.copy_(given.cuda(non_blocking=True) * 2, non_blocking=True))
    assert taken.tolist() == [0, 0]
    given.fill_(4), graph.replay()
    with pytest.raises(RaceError):
        taken.tolist()
    torch.cuda.synchronize()
    assert taken.tolist() == [8, 8]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1)).cuda()


@on_a_card
def test_a_captured_training_step_gives_the_eager_losses():
    def stepper():
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), 0.1, capturable=True)

        def step():
            optimizer.zero_grad()
            (loss := (model(batch) - 1).square().mean()).backward()
            optimizer.step()
            return loss.detach()

        on_a_side_stream(step)
        return model, step

    batch = torch.randn(8, 4, device="cuda")
    (eager, step), (graphed, other) = stepper(), stepper()
    graph, loss = captured(other)
    for _ in range(3):
        batch.normal_(), graph.replay()
        assert loss.item() == step().item()
    torch.testing.assert_close(graphed.state_dict(), eager.state_dict())


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node's stream")
@on_a_card
def test_make_graphed_callables():
    eager = network()
    sample = torch.randn(8, 4, device="cuda", requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (sample,))
    for _ in range(2):
        batch, results = torch.randn_like(sample).requires_grad_(), []
        for model in (eager, graphed):
            model.zero_grad()
            (loss := model(batch).square().sum()).backward()
            results.append((loss.item(), model[0].weight.grad.tolist()))
        assert results[0] == results[1]


@pytest.mark.saving
@pytest.mark.parametrize(("key", "kind"), [("H100", "cuda"), ("Max1550", "xpu")])
def test_the_graphs_of_other_modules(key, kind):
    with fake_devices(key, patch_torch=True):
        x = torch.ones(2, device=kind)
        torch.accelerator.synchronize()
        with torch.Stream(), (generic := torch.accelerator.Graph()):
            x.mul_(3)
        generic.replay()
        if kind == "xpu":
            with torch.xpu.graph(own := torch.xpu.XPUGraph()):
                x.add_(1)
            own.replay(), own.replay()
        assert x.tolist() == [5 if kind == "xpu" else 3] * 2


@pytest.mark.cuda
@on_a_card
def test_a_graph_holds_a_triton_kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    import triton_samples as kernels

    x, y, out = torch.tensor([[2.0], [3], [0]], device="cuda")
    graph, _ = captured(lambda: kernels.scaled_sum[(1,)](x, y, out, 1, BLOCK=32))
    assert out.item() == 0
    y.fill_(5), graph.replay()
    assert out.item() == 12


OVERWRITTEN = "accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run"


@on_a_card
def test_reduce_overhead_overwrites_an_earlier_output():
    block = torch.compile(lambda x: x * 2 + 1, mode="reduce-overhead")
    inputs = torch.arange(4.0, device="cuda")[:, None]
    assert [t.item() for t in [block(x).clone() for x in inputs]] == [1, 3, 5, 7]
    *earlier, last = [block(x) for x in inputs]
    assert last.item() == 7
    for output in earlier:
        with pytest.raises(RuntimeError, match=OVERWRITTEN):
            output + 1


@on_a_card
def test_reduce_overhead_where_inductor_uses_no_graph():
    in_place = torch.compile(lambda x: x.add_(1) * 2, mode="reduce-overhead")
    on_the_cpu = torch.compile(lambda x: x * 2, mode="reduce-overhead")
    plain = torch.compile(lambda x: x * 2)
    x = torch.zeros(1, device="cuda")
    kept = [(in_place(x), on_the_cpu(x.cpu()), plain(x)) for _ in range(3)]
    assert [[t.item() for t in row] for row in kept] == [[2] * 3, [4] * 3, [6] * 3]


@on_a_card
def test_reduce_overhead_trains():
    def losses(model):
        optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
        for batch in batches:
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            optimizer.step()
            found.append(loss.item())
        return found

    batches = torch.randn(4, 8, 4, device="cuda")
    compiled = torch.compile(network(), mode="reduce-overhead")
    assert losses(compiled) == pytest.approx(losses(network()), rel=1e-4)
