"""The catalogue of cards, and DeviceProperties.supports."""

import dataclasses

import pytest
import torch

import torch_accel_ext as accel
from compiling import compiled
from simulated_cuda import as_gpu, plug_in
from torch_accel_ext._fakes.cards.catalogue import torch_fields
from torch_accel_ext.testing import CARDS, card, fake_devices

NVIDIA = (
    "T4 V100 A10G A100-40GB A100-80GB L4 L40S RTX3090 RTX4090 RTX5090 H100 H100-PCIe H200 B200 "
    "B300 GB10"
)
AMD = "MI250X MI300X MI355X RX6600 RX7900XTX"
CLOCKS = "clock_rate memory_clock_rate memory_bus_width"


def seen(gpu: accel.DeviceProperties, names: str) -> list[object]:
    """These attributes of torch's properties for a fake. None is one that it lacks."""
    with fake_devices([gpu], patch_torch=True):
        found = getattr(torch, gpu.device.type).get_device_properties(0)
    return [getattr(found, name, None) for name in names.split()]


def test_the_keys():
    assert " ".join(CARDS) == f"{NVIDIA} {AMD} Max1550 ArcA770 ArcB580 M3Max"
    assert card("h100-pcie") is card(" H100-PCIE\n") is CARDS["H100-PCIe"]
    assert {(gpu.uuid, gpu.vendor_id, gpu.pci_bus_id) for gpu in CARDS.values()} == {(None,) * 3}
    with pytest.raises(ValueError, match=r"'A100'.*A100-40GB, A100-80GB"):
        card("A100")
    with pytest.raises(TypeError, match="must be a str"):
        card(4090)
    with pytest.raises(TypeError):
        CARDS["H100"] = CARDS["T4"]


@pytest.mark.cuda
@pytest.mark.parametrize("key", NVIDIA.split())
def test_a_card_is_what_the_backend_gives_on_a_driver_with_its_values(driver, key):
    plug_in(dataclasses.replace(as_gpu(card(key)), integrated=int(key == "GB10")))
    identity = dict.fromkeys(["uuid", "vendor_id", "pci_bus_id"])
    found = dataclasses.replace(accel.get_device_properties(), device=card(key).device, **identity)
    assert found == card(key)


@pytest.mark.parametrize(
    ("key", "name", "kind", "sizes"),
    [
        ("B300", "NVIDIA B300 SXM6 AC", ("sm_103", (10, 3), 32), (287431131136, 148, 132644864)),
        ("GB10", "NVIDIA GB10", ("sm_121", (12, 1), 32), (122570 * 2**20, 48, 25165824)),
        ("RX6600", "AMD Radeon RX 6600", ("gfx1032", (10, 3), 32), (8372224 * 1024, 14, 2097152)),
        ("ArcA770", "Intel(R) Arc(TM) A770 Graphics", (None,) * 3, (16225243136, 32, 16777216)),
    ],
)
def test_a_card_is_what_its_source_prints(key, name, kind, sizes):
    gpu = card(key)
    assert gpu.name == name
    assert (gpu.architecture, gpu.capability, gpu.warp_size) == kind
    assert (gpu.total_memory, gpu.compute_units, gpu.l2_cache_size) == sizes


def test_only_the_gb10_is_integrated():
    others = {key: gpu.is_integrated for key, gpu in CARDS.items()}
    assert (others.pop("GB10"), others.pop("M3Max"), set(others.values())) == (True, None, {False})
    assert seen(card("GB10"), "is_integrated") == [1]


@pytest.mark.parametrize(
    ("keys", "opt_in", "per_multiprocessor", "threads"),
    [
        ("L4 L40S RTX4090", 101376, 102400, 1536),  # sm_89 is not a small Hopper.
        ("H100 H100-PCIe H200 B200 B300", 232448, 233472, 2048),
        ("A10G RTX3090 RTX5090 GB10", 101376, 102400, 1536),
        ("A100-40GB A100-80GB", 166912, 167936, 2048),
        ("V100", 98304, 98304, 2048),
        ("T4", 65536, 65536, 1024),
    ],
)
def test_nvidias_limits(keys, opt_in, per_multiprocessor, threads):
    for gpu in map(card, keys.split()):
        assert gpu.shared_memory_per_block == opt_in
        assert seen(gpu, "shared_memory_per_block shared_memory_per_block_optin") == [49152, opt_in]
        assert seen(gpu, "shared_memory_per_multiprocessor") == [per_multiprocessor]
        assert seen(gpu, "max_threads_per_block max_threads_per_multi_processor") == [1024, threads]
        assert seen(gpu, "is_multi_gpu_board") == [0]
        assert torch_fields(gpu)["xcc_count"] is None


@pytest.mark.parametrize(
    ("key", "architecture", "shared", "dies"),
    [
        ("MI250X", "gfx90a:sramecc+:xnack-", 65536, 1),
        ("MI300X", "gfx942:sramecc+:xnack-", 65536, 8),
        ("MI355X", "gfx950:sramecc+:xnack-", 163840, 8),
        ("RX6600", "gfx1032", 65536, None),
        ("RX7900XTX", "gfx1100", 65536, 1),
    ],
)
def test_amds_limits(key, architecture, shared, dies):
    gpu = card(key)
    assert seen(gpu, "gcnArchName xcc_count is_multi_gpu_board") == [architecture, dies, 0]
    assert seen(gpu, "shared_memory_per_block shared_memory_per_block_optin") == [shared, shared]
    assert seen(gpu, "max_threads_per_block max_threads_per_multi_processor") == [1024, 2048]


@pytest.mark.parametrize(
    ("key", "megahertz", "bits"),
    [
        ("T4", (1590, 5001), 256),
        ("V100", (1530, 877), 4096),
        ("A100-40GB", (1410, 1215), 5120),
        ("A100-80GB", (1410, 1593), 5120),
        ("L4", (2040, 6251), 192),
        ("L40S", (2520, 9001), 384),
        ("RTX3090", (1725, 9751), 384),
        ("RTX4090", (2520, None), 384),
        ("RTX5090", (2550, 14001), 512),
        ("H100", (1980, 2619), 5120),
        ("H100-PCIe", (1755, 1593), 5120),
        ("H200", (1980, 3201), 6016),
        ("GB10", (2418, 8533), 256),
        ("MI250X", (1700, None), None),
        ("MI300X", (2100, 1300), 8192),
        ("MI355X", (2400, 2000), 8192),
        ("RX6600", (2750, 875), 128),
        ("RX7900XTX", (2526, 1250), None),
        *((key, (None, None), None) for key in ("A10G", "B200", "B300")),
    ],
)
def test_clock_rates_in_kilohertz(key, megahertz, bits):
    assert seen(card(key), CLOCKS) == [*(rate and rate * 1000 for rate in megahertz), bits]


def test_a_cards_own_values_need_its_name_and_its_architecture():
    own = f"{CLOCKS} xcc_count is_multi_gpu_board"
    for changed in (
        dataclasses.replace(card("H100"), name="NVIDIA H800"),
        dataclasses.replace(card("MI300X"), name="AMD Instinct MI300A"),
        dataclasses.replace(card("MI300X"), architecture="gfx950", capability=(9, 5)),
    ):
        assert seen(changed, f"{own} max_threads_per_block") == [None] * 5 + [1024]
    assert seen(dataclasses.replace(card("H100"), total_memory=2**30), "clock_rate") == [1980000]


def test_intels_cards():
    names = "device_id version max_num_sub_groups sub_group_sizes local_mem_size has_fp64"
    assert seen(card("ArcA770"), names) == [0x56A0, "12.55.8", 128, [8, 16, 32], 65536, False]
    assert seen(card("Max1550"), names) == [0xBD5, "12.60.7", 64, [16, 32], 131072, True]
    names = "driver_version memory_clock_rate memory_bus_width has_subgroup_2d_block_io"
    assert seen(card("ArcA770"), names) == ["1.6.32567+18", None, 64, None]
    assert seen(card("Max1550"), names) == ["1.6.33578+51", 3200, 64, True]
    assert seen(card("ArcB580"), names) == ["1.6.33578+13", None, None, True]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("T4 V100 RX6600", [False, False, False]),
        ("A10G A100-40GB A100-80GB RTX3090 MI250X RX7900XTX", [True, False, False]),
        ("Max1550 ArcA770 ArcB580", [True, False, False]),
        ("L4 L40S RTX4090 RTX5090 H100 H100-PCIe H200 B200 B300 GB10 MI355X", [True, True, False]),
        ("MI300X", [True, False, True]),
        ("M3Max", [None, False, False]),
    ],
)
def test_supports(keys, expected):
    for gpu in map(card, keys.split()):
        for kinds in (("e4m3fn", "e4m3fnuz"), ("e5m2", "e5m2fnuz")):
            dtypes = torch.bfloat16, *(getattr(torch, f"float8_{kind}") for kind in kinds)
            assert list(map(gpu.supports, dtypes)) == expected, gpu.name
        assert gpu.supports(torch.float16) is gpu.supports(torch.float32) is True
        assert gpu.supports(torch.float64) is (gpu not in (card("ArcA770"), card("M3Max")))


@pytest.mark.recent
def test_supports_fp4():
    found = [key for key, gpu in CARDS.items() if gpu.supports(torch.float4_e2m1fn_x2)]
    assert found == ["RTX5090", "B200", "B300", "GB10", "MI355X"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        # As torch 2.16's common_cuda.py groups them.
        *(
            ({"vendor": "amd", "architecture": f"gfx{number}"}, [True, has_fp8])
            for has_fp8, numbers in [
                (True, "950 1170 1171 1200 1201 1250 1250-strict"),
                (False, "908 90a 942 1100 1101 1102 1103 1150 1151 1152 1153"),
            ]
            for number in numbers.split()
        ),
        ({"vendor": "amd", "architecture": "gfx1030"}, [False, False]),
        ({"vendor": "amd", "architecture": "gfx906", "capability": (9, 0)}, [False, False]),
        ({"vendor": "amd", "architecture": "gfx1300"}, [None, None]),
        ({"vendor": "amd", "capability": (9, 0)}, [None, None]),
        ({"vendor": "nvidia"}, [None, None]),
        ({"vendor": "intel"}, [None, None]),
        ({"capability": (9, 0)}, [None, None]),
    ],
)
def test_supports_beyond_the_catalogue(fields, expected):
    gpu = accel.DeviceProperties(torch.device("cuda"), "GPU", **fields)
    assert [gpu.supports(torch.bfloat16), gpu.supports(torch.float8_e4m3fn)] == expected


def test_supports_takes_only_floating_types():
    with pytest.raises(TypeError, match="not 'bfloat16'"):
        card("T4").supports("bfloat16")
    with pytest.raises(ValueError, match=r"only floating types, and not torch\.int8"):
        card("T4").supports(torch.int8)


def test_supports_folds():
    function, graphs = compiled(
        lambda x: x + 1 if accel.get_device_properties().supports(torch.bfloat16) else x - 1
    )
    for key, expected in [("T4", -1), ("MI300X", 1), ("ArcB580", 1)]:
        with accel.testing.fake_devices([card(key)]):
            assert function(torch.zeros(())) == expected
    assert graphs == [["sub"], ["add"], ["add"]]
