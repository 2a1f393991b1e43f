"""Programs that compare the package with a GPU's driver, with torch and with the vendor's tool."""

import textwrap

from helpers import run_python

CURRENT_DEVICE_NAME = """
import torch, torch_accel_ext as accel

accel.install()
vendor = {"cuda": "nvidia", "xpu": "intel"}[torch.accelerator.current_accelerator().type]
assert torch.accelerator.device_count() > 0
for index in range(torch.accelerator.device_count()):
    torch.accelerator.set_device_index(index)
    assert torch.accelerator.current_device_name() == accel.testing.get_gpu_name(vendor, index)
"""

NVIDIA_PRELUDE = """
import ctypes, os, subprocess, sys, torch, torch_accel_ext as accel

def smi(*arguments):
    return subprocess.check_output(["nvidia-smi", *arguments], text=True).strip()
"""

NVIDIA_CHECKS = {
    "against torch": """
        listed = accel.list_devices()
        assert len(listed) == torch.cuda.device_count() > 0
        for index, ours in enumerate(listed):
            theirs = torch.cuda.get_device_properties(index)
            assert ours == accel.get_device_properties(index)
            assert (ours.name, ours.total_memory) == (theirs.name, theirs.total_memory)
            assert ours.architecture == f"sm_{theirs.major}{theirs.minor}"
            assert (ours.vendor, ours.capability) == ("nvidia", (theirs.major, theirs.minor))
            assert ours.compute_units == theirs.multi_processor_count
            assert (ours.warp_size, ours.l2_cache_size) == (theirs.warp_size, theirs.L2_cache_size)
            assert ours.shared_memory_per_block == theirs.shared_memory_per_block_optin
            assert ours.is_integrated == theirs.is_integrated
            address = theirs.pci_domain_id, theirs.pci_bus_id, theirs.pci_device_id
            assert ours.pci_bus_id.startswith("{:04x}:{:02x}:{:02x}.".format(*address))
            assert str(ours.uuid) == str(theirs.uuid) or ours.vendor_id.startswith("MIG-")
            assert accel.find_device(theirs.uuid) == ours.device
    """,
    "against nvidia-smi": """
        subprocess.run([sys.executable, "-m", "torch_accel_ext", "verify", "--json"], check=True)
        for ours in accel.list_devices():
            assert f"(UUID: {ours.vendor_id})" in smi("-L")
            if ours.vendor_id.startswith("GPU-"):
                query = "--query-gpu=pci.bus_id,memory.total", "--format=csv,noheader,nounits"
                address, mib = smi(f"--id={ours.vendor_id}", *query).split(", ")
                assert accel.find_device(address) == ours.device
                # nvidia-smi also counts what the driver keeps for itself.
                assert 0.9 < ours.total_memory / (int(mib) * 2**20) < 1.001
    """,
    "no context": """
        def has_context(index):
            flags, active = ctypes.c_uint(), ctypes.c_int()
            state = ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState
            assert state(index, ctypes.byref(flags), ctypes.byref(active)) == 0
            return bool(active.value)

        accel.current_device_name()
        for index in range(torch.cuda.device_count()):
            accel.get_device_properties(index)
        accel.audit()
        assert not any(map(has_context, range(torch.cuda.device_count())))
        torch.cuda.set_device(0)
        torch.cuda.synchronize()
        assert has_context(0)
    """,
    "fork safety": """
        def succeeds_in_a_fork(function):
            if (child := os.fork()) == 0:
                try:
                    os._exit(0 if function() else 1)
                finally:
                    os._exit(1)
            return os.waitpid(child, 0)[1] == 0

        last = accel.list_devices()[-1]
        accel.find_device(last.uuid)
        assert succeeds_in_a_fork(torch.cuda.get_device_name)
        os.environ["CUDA_VISIBLE_DEVICES"] = last.vendor_id
        assert [device.uuid for device in accel.list_devices()] == [last.uuid]
        assert (accel.get_device_uuid(), torch.cuda.device_count()) == (last.uuid, 1)
        assert not succeeds_in_a_fork(torch.cuda.get_device_name)
        assert succeeds_in_a_fork(lambda: accel.list_devices()[0].uuid == last.uuid)
    """,
}


def check(name, cold=False):
    run_python(NVIDIA_PRELUDE + textwrap.dedent(NVIDIA_CHECKS[name]), cold=cold)
