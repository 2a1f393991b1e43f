"""cuSOLVER's decompositions."""

from typing import Any

from ..layouts import laid_out
from ..table import Call, Scope, require, rule


@rule("_linalg_svd", Scope.CUDA)
def _any_driver(call: Call) -> Any:
    if call["driver"] not in (None, "gesvd", "gesvdj", "gesvda"):
        raise RuntimeError(
            f"torch.linalg.svd: unknown svd driver {call['driver']} in svd_cusolver computation"
        )
    return call.run(driver=None)


@rule("linalg_lstsq.out", Scope.CUDA)
def _only_for_full_rank(call: Call) -> Any:
    """The CPU's own default also solves the others."""
    words = "torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA"
    require((call["driver"] or "gels").lower() == "gels", words)
    return call.run(driver="gels")


@rule("_linalg_svd.default", Scope.CUDA)
def _rows_of_vh(call: Call) -> Any:
    u, s, vh = call.run()
    return u, s, laid_out(vh, range(vh.dim()))
