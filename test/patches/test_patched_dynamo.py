"""Compiles the patched queries, on the stock CUDA wheel over the simulated driver."""

import dataclasses
import textwrap

import pytest

from simulated_cuda import A100, H100, T4

from .upstream import LOAD_PLUG_IN

pytestmark = pytest.mark.patches


def test_fullgraph_recompiles_only_for_another_name(patched):
    twin = dataclasses.replace(H100, uuid=T4.uuid, pci="0000:3a:00.0")
    patched.run_python(
        """
        from torch._dynamo.testing import CompileCounter

        counter = CompileCounter()

        @torch.compile(backend=counter, fullgraph=True)
        def step(x):
            return x + 1 if "H100" in torch.accelerator.current_device_name() else x - 1

        for index, result, compilations in [(0, 1, 1), (1, 1, 1), (2, -1, 2), (0, 1, 2)]:
            torch.accelerator.set_device_index(index)
            assert step(torch.zeros(1)).item() == result
            assert counter.frame_count == compilations

        # An index that changes from call to call becomes symbolic.
        @torch.compile(backend="eager", fullgraph=True)
        def name_of(x, index):
            return x + 1, torch.accelerator.get_device_name(index)

        for index in (0, 1, 2, 0):
            assert name_of(torch.zeros(1), index)[1] == torch.cuda.get_device_name(index)

        # The UUID is not folded. It must break the graph, not go stale.
        @torch.compile(backend="eager")
        def identify(x):
            return x + 1, torch.accelerator.get_device_uuid()

        for index in (0, 1):
            torch.accelerator.set_device_index(index)
            assert identify(torch.zeros(1))[1] == torch.accelerator.get_device_uuid(index)
        """,
        gpus=[H100, twin, A100],
    )


def test_a_compiled_query_raises_the_eager_message_and_follows_a_recovery(patched, plug_ins):
    patched.run_python(
        LOAD_PLUG_IN.format(library=plug_ins["rebuilt"])
        + """
        class Unplugged(Exception):
            def __init__(self, index, reason):
                super().__init__(f"{index} is {reason}")

        def get_device_name(index):
            if index == 1:
                raise error
            return "Present"

        def name(x):
            return x + 1, torch.accelerator.current_device_name()

        def name_or_default(x):
            try:
                return name(x)[1]
            except type(error) as caught:
                return str(caught)

        module.get_device_name = get_device_name
        plain = RuntimeError("gone"), NotImplementedError("gone"), ValueError("gone")
        for error in (*plain, AssertionError("gone"), Unplugged(1, "gone"), OSError(5, "gone")):
            torch.compiler.reset()
            catching = torch.compile(name_or_default, backend="eager", fullgraph=error in plain)
            for index, expected in [(1, str(error)), (0, "Present"), (1, str(error))]:
                torch.accelerator.set_device_index(index)
                assert catching(torch.zeros(1)) == expected
            with pytest.raises(type(error)) as raised:
                torch.compile(name, backend="eager")(torch.zeros(1))
            assert raised.value is error
        """
    )


def test_only_the_context_of_another_devices_stream_breaks_the_graph(patched):
    patched.run_python(f"""
        def name_under(x, stream):
            with torch.cuda.stream(stream):
                return x + 1, torch.accelerator.current_device_name()

        whole = torch.compile(name_under, backend="eager", fullgraph=True)
        assert whole(torch.zeros(1), torch.cuda.Stream(0))[1] == "{H100.name}"
        with pytest.raises(torch._dynamo.exc.Unsupported, match="stream is on another device"):
            whole(torch.zeros(1), torch.cuda.Stream(1))
    """)


def test_one_rank_compiles_set_stream_for_all(patched):
    patched.run_python("""
        from torch._dynamo.testing import CompileCounter

        torch.compiler.config.compile_on_one_rank = True

        @torch.compile(backend=(counter := CompileCounter()), fullgraph=True)
        def step(x):
            torch.cuda.set_stream(torch.cuda.current_stream())
            return x + 1

        for index in (0, 1):
            torch.cuda.set_device(index)
            step(torch.zeros(1))
        assert counter.frame_count == 1
    """)


def test_functions_with_a_handler_are_listed_where_upstream_wants_them(patched):
    patched.run_python("""
        from torch._dynamo import trace_rules

        for name in ("torch.accelerator.current_device_name", "torch.accelerator.get_device_name"):
            assert name in trace_rules.manual_torch_name_rule_map
            assert name not in trace_rules.torch_non_c_binding_in_graph_functions
    """)


def on_an_h100_and_then_a_t4(patched, folder, code, **env):
    """What each prints. The script is a file, because torch saves only code that has a source."""
    script = folder / "saved.py"
    script.write_text(
        "import pathlib, torch\n"
        "def step(x):\n"
        "    return x[0 if 'H100' in torch.accelerator.get_device_name(0) else 1]\n"
        "x, saved = torch.tensor([1, -1]), pathlib.Path(__file__).with_suffix('.bin')\n"
        + textwrap.dedent(code)
    )
    env["TORCHINDUCTOR_CACHE_DIR"] = folder / "cache"
    start = f"import sys; sys.path.append('{folder}'); import saved"
    return [float(patched.run_python(start, [gpu], env).stdout) for gpu in (H100, T4)]


def test_a_precompile_cache_from_other_hardware_gives_this_machines_answer(patched, tmp_path):
    code = """
        import sys
        sys.modules["triton"] = None  # Inductor would start it, which takes a real driver.
        if saved.exists():
            assert torch.compiler.load_cache_artifacts(saved.read_bytes())
        print(torch.compile(step, fullgraph=True)(x).item())
        if not saved.exists():
            saved.write_bytes(torch.compiler.save_cache_artifacts()[0])
    """
    assert on_an_h100_and_then_a_t4(patched, tmp_path, code, TORCH_CACHING_PRECOMPILE=1) == [1, -1]


def test_what_is_compiled_ahead_of_time_keeps_its_answer(patched, tmp_path):
    code = """
        if not saved.exists():
            whole = torch.compile(step, fullgraph=True, backend="aot_eager")
            whole.aot_compile(((x,), {})).save_compiled_function(str(saved))
            model = type("Model", (torch.nn.Module,), {"forward": lambda self, x: step(x)})()
            torch.export.save(torch.export.export(model, (x,), strict=True), f"{saved}.pt2")
        assert torch.export.load(f"{saved}.pt2").module()(x) == 1
        print(torch.compiler.load_compiled_function(saved.open("rb"))(x).item())
    """
    assert on_an_h100_and_then_a_t4(patched, tmp_path, code) == [1, 1]
