"""What an NVIDIA card does. One table, for a fake, for torch without a GPU and for a real card.

Each row is a function that asserts, and runs in a process in which CUDA has not started.
"""

import functools
import io
import multiprocessing
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

MIXED = "Expected all tensors to be on the same device"
TABLE = {}
COMPUTES = True  # False over the empty runtime, whose kernels do nothing.


def row(*, cards=1, kernels=True):
    """`kernels=False` marks a row that computes nothing, and so runs over the simulated driver."""

    def add(function):
        function.cards, function.kernels = cards, kernels
        return TABLE.setdefault(function.__name__, function)

    return add


def computed(holds):
    """For a claim about values that a kernel makes."""
    return holds or not COMPUTES


def assert_close(found, expected, **tolerances):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if COMPUTES:
        torch.testing.assert_close(found, expected, **tolerances)


def ones(*shape, **options):
    return torch.ones(*shape, **{"device": "cuda", **options})


def refused(kind, words, *calls):
    for call in calls:
        with pytest.raises(kind, match=words):
            call()


def in_a_fork(function):
    """The text of its error, or None."""

    def child():
        try:
            function()
            sender.send(None)
        except Exception as error:
            sender.send(str(error))

    receiver, sender = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=child).start()
    assert receiver.poll(60)
    return receiver.recv()


@row()
def a_cpu_tensor_may_not_join():
    refused(
        RuntimeError,
        MIXED,
        lambda: ones(4) + torch.arange(4),
        lambda: torch.ones(4).add_(ones(4)),
        lambda: torch.tensor(1.0).add_(ones(())),
        lambda: ones(2, 2) @ torch.ones(2, 2),
        lambda: torch.cat([ones(1), torch.ones(1)]),
        lambda: torch.where(torch.ones(2, dtype=torch.bool), ones(2), ones(2)),
        lambda: nn.Linear(2, 2).cuda()(torch.ones(1, 2)),
        lambda: nn.Embedding(2, 2).cuda()(torch.tensor([0])),
        lambda: ones(2).index_select(0, torch.tensor(0)),
        lambda: ones(2).gather(0, torch.tensor([0])),
        lambda: nn.functional.cross_entropy(ones(1, 2), torch.tensor([0])),
        lambda: ones(2).index_put_((torch.tensor([0, 1]),), torch.ones(2)),
        lambda: torch.add(ones(2), ones(2), out=torch.empty(2)),
    )


@row()
def a_cpu_scalar_and_cpu_indices_may():
    assert computed(
        (ones(2) * torch.tensor(3.0)).tolist() == (torch.tensor(3.0) * ones(2)).tolist() == [3, 3]
    )
    x = torch.arange(4, device="cuda")
    x[torch.tensor([0])] = 7
    assert computed(x[torch.tensor([0, 3])].tolist() == [7, 3])
    assert x[torch.tensor([True, False, False, False])].device == x.device
    assert computed(x.masked_fill(x > 2, torch.tensor(0)).tolist() == [0, 1, 2, 0])
    assert computed(torch.zeros(1).fill_(x[0]).item() == 7)
    assert computed(ones(2).bernoulli_(torch.zeros(2)).tolist() == [0, 0])


@row()
def a_cpu_tensor_takes_no_indices_from_the_card():
    index = torch.tensor([0], device="cuda")
    refused(RuntimeError, "indices should be either on cpu", lambda: torch.ones(2)[index])


@row()
def a_convolution_names_both_types():
    words = rf"Input type \(torch.FloatTensor\) and .* \(torch.cuda.FloatTensor\)|{MIXED}"
    refused(RuntimeError, words, lambda: nn.Conv2d(1, 1, 1).cuda()(torch.ones(1, 1, 2, 2)))


@row(cards=2)
def two_cards_do_not_mix_but_copy():
    refused(RuntimeError, MIXED, lambda: ones(2, device="cuda:1") - torch.zeros(2).cuda())
    refused(RuntimeError, MIXED, lambda: ones(2) + ones((), device="cuda:1"))
    assert computed(ones(2, device="cuda:1").copy_(ones(2) * 2).tolist() == [2, 2])
    with torch.cuda.device(1):
        assert ones(1).device == torch.device(1) == torch.device("cuda", 1)
        assert (ones(1, device="cuda:0") + 1).device.index == 0


@row()
def numpy_needs_the_cpu():
    refused(TypeError, r"Use Tensor.cpu\(\)", lambda: ones(1).numpy())


@row()
def a_generator_must_be_of_the_type():
    cpu, own = torch.Generator(), torch.Generator("cuda")
    words = "Expected a 'cuda' device type for generator but found 'cpu'"
    refused(RuntimeError, words, lambda: torch.randn(1, device="cuda", generator=cpu))
    refused(RuntimeError, "Expected a 'cpu' device type", lambda: torch.randn(1, generator=own))
    assert isinstance(own, torch.Generator)


@row()
def seeds_and_states_repeat_the_numbers():
    def draw():
        return torch.rand(3, device="cuda").tolist(), nn.functional.dropout(ones(64)).tolist()

    torch.manual_seed(5)
    cpu_state, first, state, second = (
        torch.get_rng_state(),
        draw(),
        torch.cuda.get_rng_state(),
        draw(),
    )
    assert computed(first != second)
    assert torch.equal(cpu_state, torch.get_rng_state())
    assert (state.numel(), torch.cuda.initial_seed()) == (16, 5)
    torch.cuda.set_rng_state(state)
    assert computed(draw() == second)
    torch.cuda.manual_seed(5)
    assert computed(draw() == first)
    own = torch.Generator("cuda").manual_seed(5)
    assert computed(torch.rand(3, device="cuda", generator=own).tolist() == first[0])


@row(kernels=False)
def bad_devices():
    count = torch.cuda.device_count()
    torch.cuda.init()
    refused(RuntimeError, "invalid device ordinal", lambda: torch.cuda.set_device(count))
    refused(RuntimeError, "invalid device ordinal", lambda: torch.empty(1, device=count))
    refused(AssertionError, "Invalid device id", lambda: torch.cuda.get_device_name(count))
    refused(RuntimeError, "Invalid device argument", lambda: torch.cuda.memory_stats(count))
    refused(ValueError, "specified index", lambda: torch.cuda.set_device("cuda"))
    refused(ValueError, "Expected a cuda device", lambda: torch.cuda.memory_allocated("cpu"))


@row()
def more_than_the_cards_memory():
    total = torch.cuda.get_device_properties(0).total_memory
    refused(
        torch.OutOfMemoryError,
        "CUDA out of memory. Tried to allocate",
        lambda: torch.empty(total, dtype=torch.int16, device="cuda"),
        lambda: ones(2**20, 1) + ones(1, 2**20),
    )
    assert torch.cuda.memory_stats()["num_ooms"] == 2
    torch.cuda.set_per_process_memory_fraction(2**26 / total)
    refused(torch.OutOfMemoryError, "out of memory", lambda: ones(2**25))
    assert computed(ones(2**20).sum().item() == 2**20)


@row(kernels=False)
def memory_is_counted_in_blocks_of_512_bytes():
    x = torch.empty(1000, device="cuda")
    view, small = x[1:], torch.empty(1, device="cuda")
    assert torch.cuda.memory_allocated() == 4096 + 512
    del x, small
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (4096, 4608)
    del view
    assert torch.cuda.memory_reserved() > torch.cuda.memory_allocated() == 0
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == 0
    assert "CUDA OOMs: 0" in torch.cuda.memory_summary()


@row()
def emptying_the_cache_frees_what_is_reserved():
    ones(2**22)
    free = torch.cuda.mem_get_info()[0]
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0
    assert torch.cuda.mem_get_info()[0] >= free + 2**24


@row(kernels=False)
def a_fork_after_the_start_has_no_cuda():
    assert not torch.cuda.is_initialized()
    torch.cuda.get_device_capability()
    assert torch.cuda.is_initialized()
    assert "Cannot re-initialize CUDA" in in_a_fork(lambda: torch.empty(1, device="cuda"))


@row(kernels=False)
def asking_for_availability_spoils_a_fork_too():
    assert torch.cuda.is_available()
    assert not torch.cuda.is_initialized()
    assert "Cannot re-initialize CUDA" in in_a_fork(torch.cuda.init)


@row()
def a_fork_cannot_use_its_parents_tensors():
    x = ones(1)
    assert "initializ" in in_a_fork(lambda: x + 1)


@row(cards=2, kernels=False)
def a_new_thread_starts_on_the_first_card():
    torch.cuda.set_device(1)
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.cuda.current_device()))
    thread.start()
    thread.join()
    assert (seen, torch.cuda.current_device()) == ([0], 1)


@row()
def integers_have_no_matrix_product():
    x = ones(2, 2, dtype=torch.int64)
    refused(RuntimeError, "\"addmm_cuda\" not implemented for 'Long'", lambda: x @ x)
    refused(RuntimeError, "not implemented for 'Long'", lambda: x[None] @ x[None], lambda: x @ x[0])


@row()
def fp8_products_need_the_hardware():
    def multiply():
        x = ones(16, 16).to(torch.float8_e4m3fn)
        return torch._scaled_mm(x, x.t(), ones(()), ones(()), out_dtype=torch.float32)

    if torch.cuda.get_device_capability() >= (8, 9):
        assert computed(multiply()[0, 0].item() == 16)
    else:
        refused(RuntimeError, "compute capability >= 9.0 or 8.9", multiply)


@row()
def what_only_the_card_takes_works():
    assert computed(torch.histc(torch.arange(4, device="cuda"), 2, 0, 4).tolist() == [2, 2])
    assert computed(nn.functional.avg_pool3d(ones(1, 2, 2, 2).half(), 2).tolist() == [[[[1]]]])
    x = ones(2, dtype=torch.float16, requires_grad=True)
    x.softmax(0, dtype=torch.float32)[0].backward()
    assert x.grad.dtype == torch.float16
    assert computed(x.grad.tolist() == [0.25, -0.25])


@row()
def what_only_the_cpu_has_does_not():
    refused(NotImplementedError, "'CUDA' backend", lambda: torch.histogram(ones(2)))


@row()
def arguments_alias_and_are_resized():
    x, out = torch.arange(4.0, device="cuda"), ones(0)
    x[:2].mul_(2)
    assert torch.add(x, x, out=out) is out
    assert computed(out.tolist() == [0, 4, 4, 6])
    refused(RuntimeError, "single memory location", lambda: x[1:].add_(x[:-1]))
    view = x[:2]
    x.resize_(100).fill_(9)
    assert computed(view.tolist() == [9, 9])
    assert computed((ones(1, dtype=torch.cfloat) * 1j).conj().mul(1).tolist() == [-1j])


@row()
def autocast_and_the_scaler():
    model = nn.Linear(2, 1).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
    weights = []
    for size in (1e-3, 1e4):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            result = model(ones(1, 2) * size)
            assert (result.dtype, result.softmax(0).dtype) == (torch.float16, torch.float32)
        weights.append(model.weight.tolist())
        scaler.scale(result.float().mean() / 8).backward()
        scaler.step(optimizer)
        scaler.update()
    assert computed(
        weights[0] != weights[1] == model.weight.tolist()
    )  # The second step overflowed.
    assert computed(scaler.get_scale() == 2**15)


@row()
def recurrent_layers_and_padded_encoders_agree_with_the_cpu():
    x, mask = torch.rand(2, 3, 8), torch.tensor([[False] * 3, [False, False, True]])
    for layer in (nn.LSTM(8, 4, 2), nn.GRU(8, 4, bias=False)):
        expected = layer(x)[0]
        assert_close(layer.cuda()(x.cuda())[0].cpu(), expected, atol=1e-3, rtol=0)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    with torch.inference_mode():
        expected = encoder(x, src_key_padding_mask=mask)
        found = encoder.cuda()(x.cuda(), src_key_padding_mask=mask.cuda())
    assert_close(found.cpu(), expected, atol=1e-3, rtol=0)


@row()
def streams_and_events():
    side, default = torch.cuda.Stream(priority=-1), torch.cuda.current_stream()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    assert side != default == torch.cuda.default_stream()
    assert (side.priority, default.cuda_stream, start.device) == (-1, 0, None)
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        assert torch.accelerator.current_stream().stream_id == side.stream_id
        start.record()
        x = ones(2)
        end.record()
    default.wait_stream(side)
    x.record_stream(default)
    torch.cuda.synchronize()
    assert torch.cuda.current_stream() == default
    assert end.query()
    assert start.elapsed_time(end) >= 0
    if torch.__version__ >= "2.8":  # Earlier, torch leaves this to the runtime.
        untimed = side.record_event()
        refused((RuntimeError, ValueError), "timing", lambda: untimed.elapsed_time(end))


@row()
def pinned_memory():
    pinned = torch.empty(4, pin_memory=True)
    assert (pinned.device.type, pinned[1:].is_pinned()) == ("cpu", True)
    assert not torch.empty(4).is_pinned()
    assert ones(1).to("cpu", non_blocking=True).is_pinned()
    refused(RuntimeError, "dense CPU tensors", ones(1).pin_memory, lambda: ones(1, pin_memory=True))
    batches = list(torch.utils.data.DataLoader(range(4), 2, pin_memory=True, num_workers=1))
    assert [(b.tolist(), b.is_pinned()) for b in batches] == [([0, 1], True), ([2, 3], True)]


@row()
def saving_and_loading():
    x = torch.arange(4, device="cuda")
    torch.save([x, x[2:]], file := io.BytesIO())
    whole, part = torch.load(io.BytesIO(file.getvalue()))
    whole.add_(1)
    assert part.device == x.device
    assert computed(part.tolist() == [3, 4])
    assert computed(torch.equal(pickle.loads(pickle.dumps(x)), x))
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[0].is_cpu
    count = torch.cuda.device_count()
    refused(
        RuntimeError,
        rf"device_count\(\) is {count}",
        lambda: torch.load(io.BytesIO(file.getvalue()), map_location=f"cuda:{count}"),
    )


@row()
def storages_legacy_types_and_dlpack():
    x = torch.cuda.FloatTensor([1, 2])
    assert isinstance(x, torch.cuda.FloatTensor)
    assert not isinstance(x.cpu(), torch.cuda.FloatTensor)
    assert torch.ones(1).type(torch.cuda.LongTensor).type() == "torch.cuda.LongTensor"
    assert computed((torch.from_dlpack(x) + 1).tolist() == [2, 3])
    x.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == 0
    assert computed(torch.UntypedStorage([1, 2], device="cuda").resize_(3).tolist()[:2] == [1, 2])
    refused(RuntimeError, "different device", lambda: x.set_(torch.ones(1).untyped_storage()))


@row(cards=2)
def data_parallel():
    model, x = nn.Linear(2, 1).cuda(), torch.rand(4, 2, device="cuda")
    result = nn.DataParallel(model, [0, 1])(x)
    result.sum().backward()
    assert_close(result, model(x))
    assert_close(model.weight.grad, x.sum(0, keepdim=True))


@row()
def compiling_and_checkpointing():
    def step(x):
        return nn.functional.dropout(x.sin(), 0.5) * 2

    def checkpointed(x):
        return torch.utils.checkpoint.checkpoint(step, x, use_reentrant=False)

    x = ones(64, requires_grad=True)
    for forward in (torch.compile(step), checkpointed, torch.compile(checkpointed)):
        result = forward(x)
        (gradient,) = torch.autograd.grad(result.sum(), x)
        assert computed(torch.equal(gradient != 0, result != 0))


@row()
def torchscript():
    unit = torch.jit.CompilationUnit("def f(x):\n  (x * 2 + 1).sin().sum().backward()\n")
    x = ones(2, requires_grad=True)
    x.sum().backward()
    for _ in range(3):
        unit.f(x)
    assert_close(x.grad, 1 + 6 * (ones(2) * 3).cos())


@row()
def cudnn_and_cufft_answer():
    assert bool(torch.backends.cudnn.version()) == torch.backends.cudnn.is_available()
    torch.backends.cuda.cufft_plan_cache.clear()


@row()
def sync_debug_mode_names_the_calls_that_wait():
    x, pinned = ones(4), torch.ones(4).pin_memory()
    mask, indices = x > 0, torch.tensor([0, 1], device="cuda")
    waiting = [x.cpu, x.tolist, x[0].item, x.nonzero, torch.ones(1).cuda, pinned.cuda]
    waiting += [lambda: x[mask], lambda: x[[0, 1]], torch.cuda.current_stream().synchronize]
    torch.cuda.set_sync_debug_mode("error")
    for call in waiting:
        with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
            call()
    x[mask] = 1
    x[indices], x.sum(), x.masked_fill(mask, 1), x * torch.tensor(2), torch.cuda.synchronize()
    pinned.cuda(non_blocking=True), x.to("cpu", non_blocking=True)
    torch.cuda.set_sync_debug_mode("warn")
    with pytest.warns(UserWarning, match="called a synchronizing CUDA operation"):
        x.cpu()
    assert torch.cuda.get_sync_debug_mode() == 1


@row()
def large_numbers_beside_float16():
    x = ones(2).half()
    refused(RuntimeError, "without overflow", lambda: torch.where(x > 0, -1e9, x))
    refused(RuntimeError, "without overflow", lambda: x.masked_fill(x > 0, -1e9))
    assert computed(nn.functional.hardtanh(x, -1e9, 1e9).tolist() == [1, 1])
    found = x.clamp(-1e9, 1e9), x * -6e4 + 7e4, (x / 128).add(x / 128, alpha=2**20 - 1)
    assert computed([each[0].item() for each in found] == [1, 10000, 8192])
    scaled = [(x / 128 * torch.tensor(2.0**16, device=device))[0] for device in ("cpu", "cuda")]
    assert computed([each.item() for each in scaled] == [512, torch.inf])


@row()
def repeated_indices_have_a_gradient_beyond_bfloat16s_last_digit():
    ids = torch.zeros(1000, dtype=torch.int64, device="cuda")
    for look_up in (nn.functional.embedding, lambda ids, table: table[ids]):
        table = ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
        look_up(ids, table).sum().backward()
        assert computed(table.grad.item() == 1000)


@row()
def atomic_sums_and_outer_scans_stop_at_bfloat16s_last_digit():
    ids = torch.zeros(1000, dtype=torch.int64, device="cuda")
    one, terms = ones(1, 2, dtype=torch.bfloat16), ones(1000, 2, dtype=torch.bfloat16)
    places = ids[:, None].expand(terms.shape)
    sums = [
        lambda: one.index_add(0, ids, terms),
        lambda: one[:, 0].clone().index_add_(0, ids, terms[:, 0]),
        lambda: one.scatter_add(0, places, terms),
        lambda: one.scatter_reduce(0, places, terms, "sum"),
    ]
    scans = lambda: terms.cumsum(0)[-1], lambda: (terms > 0).cumsum(0, dtype=terms.dtype)[-1]
    for call in (*sums, *scans, lambda: one.scatter(0, places, 1, reduce="add")):
        assert computed((call() == 256).all())
    assert computed((terms.t().cumsum(1)[:, -1] > 900).all())
    torch.use_deterministic_algorithms(True)
    for call in sums:
        assert computed((call() == 1000).all())
    table, rows = one.repeat(1, 64), terms.repeat(1, 64)  # Wider than a warp.
    for total in (table.index_add(0, ids, rows), table.index_put((ids,), rows, accumulate=True)):
        assert computed((total == 256).all())


@row()
def fused_sgd_moves_every_half():
    weights = ones(40, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD([weights], 0.25, momentum=0.5, fused=True)
    for _ in range(2):
        weights.grad = torch.ones_like(weights)
        optimizer.step()
    assert computed(weights.tolist() == [1 - 0.25 - 0.25 * 1.5] * 40)


@row()
def recurrent_layers_have_no_forward_mode_and_one_dtype():
    lstm_cell = nn.LSTMCell(2, 2).cuda()
    for layer in (nn.LSTM(2, 2).cuda(), nn.GRU(2, 2).cuda(), lstm_cell, nn.GRUCell(2, 2).cuda()):
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward AD with _"):
            layer(forward_ad.make_dual(ones(1, 2), ones(1, 2)))
    states = ones(1, 2), ones(1, 2).half()
    refused(RuntimeError, "type Float but found Half", lambda: lstm_cell(ones(1, 2), states))


@row()
def least_squares_have_one_driver():
    a, b = torch.eye(3, 2).cuda(), ones(3, 1)
    refused(RuntimeError, "other than `gels`", lambda: torch.linalg.lstsq(a, b, driver="gelsd"))
    found = torch.linalg.lstsq(a, b)
    assert (found.residuals.shape, found.rank.shape) == ((1,), (0,))


@row()
def a_kernel_asserts_what_it_finds_in_the_values():
    def fails(call):
        call()
        torch.cuda.synchronize()

    calls = [
        lambda: ones(3).masked_scatter(ones(3) > 0, ones(2)),
        lambda: nn.functional.embedding_bag(ones(1, 1).long() * 3, ones(3, 2)),
        lambda: torch.multinomial(ones(3) * torch.nan, 1),
        lambda: torch.bernoulli(ones(2) * 2),
        lambda: torch.poisson(-ones(2)),
        lambda: torch._assert_async(ones(()) < 0),
    ]
    for call in calls if COMPUTES else ():  # After one, a real card serves only a new process.
        assert "device-side assert triggered" in in_a_fork(functools.partial(fails, call))


@row()
def nested_and_sparse_tensors_move():
    there = torch.nested.nested_tensor([torch.ones(1), torch.zeros(2)]).cuda()
    back = there.half().cpu()
    assert (there.is_cuda, back.is_cpu) == (True, True)
    assert torch.empty_like(torch.eye(2).to_sparse().cuda(), device="cpu").is_cpu
    assert computed([piece.tolist() for piece in back.unbind()] == [[1], [0, 0]])
