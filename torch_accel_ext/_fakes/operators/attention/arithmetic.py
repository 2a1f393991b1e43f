"""Attention and its gradients, a few rows of scores at a time, so that memory is linear.

The work is done on the host's views of the card's tensors, so no scratch copy counts against a
card. All have the shape (batch, heads, length, size). The results are written into given tensors.
"""

import dataclasses
import math
from collections.abc import Iterator

import torch
from torch import Tensor

_SCORES_AT_ONCE = 2**19
_FEWEST_ROWS = 32
_FUSED_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def on_host(tensor: Tensor) -> Tensor:
    """The same memory as a tensor of the CPU's, which is valid while the given one lives."""
    storage = tensor.untyped_storage()
    place = storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    memory = torch._C._construct_storage_from_data_pointer(*place)
    return view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


@dataclasses.dataclass
class Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    scale: float | None
    dropout: float
    seed: int
    # How far before and after its own place a query sees. None is no limit.
    before: int | None = None
    after: int | None = None
    ends_together: bool = False  # Whether the last query has the last key's place.

    def forward(self, out: Tensor, logsumexp: Tensor | None, if_masked: float) -> None:
        """A query that sees no key gets zeros, and `if_masked` as its logsumexp."""
        query, key, value = self._wide()
        for rows, keys, scores, kept in self._blocks(query, key):
            top = scores.amax(-1, keepdim=True)
            is_masked = top == -math.inf
            weights = scores.sub_(top.masked_fill_(is_masked, 0)).exp_()
            total = weights.sum(-1, keepdim=True).masked_fill_(is_masked, 1)
            out[rows] = ((weights if kept is None else weights.mul_(kept)) @ value[keys]).div_(
                total
            )
            if logsumexp is not None:
                logsumexp[rows] = total.log_().add_(top).masked_fill_(is_masked, if_masked)[..., 0]
        if not key.size(2):
            out.zero_()

    def backward(self, grad: Tensor, out: Tensor, logsumexp: Tensor, into: list[Tensor]) -> None:
        """`into` takes the gradients of the query, the key, the value and perhaps the bias."""
        if not self.query.numel():
            for result in into:
                result.zero_()
            return
        query, key, value = self._wide()
        grad = _contiguous_floats(grad)
        if self._is_plain:
            given = grad, query, key, value, out.float(), logsumexp, 0.0, self.after == 0
            found = _FUSED_BACKWARD(*given, scale=1.0)
        else:
            found = self._gradients(grad, (query, key, value), out, logsumexp, into[3:])
        found[0].mul_(self._scale)
        for result, wide in zip(into, found, strict=False):
            if result.size(1) != wide.size(1):
                wide = wide.unflatten(1, (result.size(1), -1)).sum(2)
            result.copy_(wide.sum_to_size(result.shape))

    @property
    def _is_plain(self) -> bool:
        """Whether the CPU has a kernel for it. Its forward kernel would turn some NaNs to zeros."""
        is_square = self.query.size(2) == self.key.size(2)
        sees_plainly = self.before is None and self.after in (None, 0 if is_square else None)
        is_alike = self.query.size(3) == self.value.size(3) and self.key.numel() > 0
        return sees_plainly and is_alike and self.bias is None and not self.dropout

    def _gradients(
        self,
        grad: Tensor,
        inputs: tuple[Tensor, ...],
        out: Tensor,
        logsumexp: Tensor,
        of_biases: list[Tensor],
    ) -> tuple[Tensor, ...]:
        query, key, value = inputs
        means = (grad * out).sum(-1, keepdim=True)
        of_query, of_key, of_value = (torch.zeros_like(t) for t in inputs)
        for of_bias in of_biases:
            of_bias.zero_()
        for rows, keys, scores, kept in self._blocks(query, key):
            weights = scores.sub_(logsumexp[rows].unsqueeze(-1)).exp_()
            slopes = grad[rows] @ value[keys].mT
            if kept is not None:
                slopes.mul_(kept)
            slopes.sub_(means[rows]).mul_(weights)
            of_value[keys].add_((weights if kept is None else weights.mul_(kept)).mT @ grad[rows])
            of_key[keys].add_(slopes.mT @ query[rows])
            of_query[rows] = slopes @ key[keys]
            for of_bias in of_biases:
                of_bias[rows][..., keys[2]] = slopes
        return of_query, of_key, of_value

    @property
    def _scale(self) -> float:
        return max(self.query.size(3), 1) ** -0.5 if self.scale is None else self.scale

    def _wide(self) -> tuple[Tensor, Tensor, Tensor]:
        """In float32, with the query scaled, and with a key and a value for each of its heads."""
        heads = self.query.size(1)
        query, key, value = (
            _contiguous_floats(
                t if t.size(1) == heads else t.repeat_interleave(heads // t.size(1), 1)
            )
            for t in (self.query, self.key, self.value)
        )
        return query * self._scale, key, value

    def _blocks(
        self, query: Tensor, key: Tensor
    ) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...], Tensor, Tensor | None]]:
        """Indices of some queries and of the keys that they see, their scores, and dropout's
        factors. Each pass gives the same."""
        (batch, heads, length, _), count = query.shape, key.size(2)
        if not batch * heads * length * count:
            return
        height = min(length, max(_FEWEST_ROWS, _SCORES_AT_ONCE // (heads * count)))
        depth = max(1, _SCORES_AT_ONCE // (heads * count * height))
        shift = count - length if self.ends_together else 0
        generator = torch._C.Generator().manual_seed(self.seed) if self.dropout else None
        for item in range(0, batch, depth):
            for row in range(0, length, height):
                place = row + shift
                seen = count if self.after is None else max(1, place + height + self.after)
                rows = slice(item, item + depth), slice(None), slice(row, row + height)
                keys = *rows[:2], slice(seen)
                scores = query[rows] @ key[keys].mT
                if self.bias is not None:
                    scores += self.bias[rows][..., :seen]
                if self.after is not None:
                    scores.masked_fill_(_flags(scores).triu_(place + self.after + 1), -math.inf)
                if self.before is not None:
                    scores.masked_fill_(_flags(scores).tril_(place - self.before - 1), -math.inf)
                yield rows, keys, scores, self._kept(scores, generator) if generator else None

    def _kept(self, scores: Tensor, generator: torch.Generator) -> Tensor:
        # Each number that is drawn decides four scores, which is much faster than bernoulli_.
        bits = scores.new_empty(-(-scores.numel() // 4), dtype=torch.int64)
        bits.random_(-(2**63), None, generator=generator)
        draws = bits.view(torch.int16)[: scores.numel()].view(scores.shape).float()
        factor = 1 / (1 - self.dropout) if self.dropout < 1 else 0
        return draws.ge_(round(self.dropout * 2**16) - 2**15).mul_(factor)


def _contiguous_floats(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def _flags(scores: Tensor) -> Tensor:
    return scores.new_ones(scores.shape[2:], dtype=torch.bool)
