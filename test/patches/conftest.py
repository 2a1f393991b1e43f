import pytest

from tools.patch_series import base, series
from tools.xla_evaluation import setups

from .overlay import PatchedTorch, shared_library


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    """The base with the series applied."""
    folder = tmp_path_factory.mktemp("pytorch")
    base.create(folder, series.changed_files())
    series.apply(folder)
    return folder


@pytest.fixture(scope="session")
def patched(tree, tmp_path_factory):
    return PatchedTorch(tree, tmp_path_factory.mktemp("patched"))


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
