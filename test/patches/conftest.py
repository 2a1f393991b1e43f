import pytest

from tools.xla_evaluation import setups

from .native import shared_library
from .overlay import PatchedTorch, patched_tree


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    """The installed release's base, with its series applied."""
    return patched_tree(tmp_path_factory.mktemp("pytorch"))


@pytest.fixture(scope="session")
def patched(tree, tmp_path_factory):
    return PatchedTorch(tree, tmp_path_factory.mktemp("patched"))


@pytest.fixture(scope="session")
def with_extension(tmp_path_factory):
    """The variables under which torch_accel_ext is compiled once for the patched torch."""
    cache = tmp_path_factory.mktemp("extensions")
    return {"TORCH_EXTENSIONS_DIR": cache, "TORCH_ACCEL_EXT_NATIVE": "require", "CXXFLAGS": "-O0"}


@pytest.fixture(scope="session")
def plug_ins(tree, tmp_path_factory):
    """Builds of plug_in.cpp, by what each knows of the series."""
    folder = tmp_path_factory.mktemp("plug_ins")
    return {
        "built before": shared_library("plug_in.cpp", folder / "before.so"),
        "rebuilt": shared_library("plug_in.cpp", folder / "rebuilt.so", patched=tree),
        "implements": shared_library(
            "plug_in.cpp", folder / "implements.so", "-DIMPLEMENTS_IDENTITY", patched=tree
        ),
    }


@pytest.fixture(scope="session")
def stand_in(tree, tmp_path_factory):
    return setups.StandIn(tree, tmp_path_factory.mktemp("xla"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("patches"):
            item.add_marker(pytest.mark.xdist_group("patches"))
