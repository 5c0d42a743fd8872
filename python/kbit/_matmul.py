"""Products with low-bit and dense weights. All but the last dimension of an input count as rows."""

from array import array as host_array
from collections.abc import Sequence
from typing import Any

from kbit import _native
from kbit._blockwise import Weight4, pack_weight
from kbit._errors import ArgumentError
from kbit._frameworks import Call, Operand, begin
from kbit._types import FLOATS, ArrayLike, Shape, choose

MOST_PRODUCTS = 4
_LAYOUTS = {"nk": 0, "kn": 1}
_EXEC_INT8_ACTIVATIONS = 1 << 3
LowRank = tuple[ArrayLike, ArrayLike]


def check_rank(name: str, shape: Shape, rank: int) -> None:
    if len(shape) != rank:
        raise ArgumentError(f"{name} has shape {list(shape)}; it needs {rank} dimensions")


def _begin_product(name: str, source: ArrayLike, int8_activations: bool) -> Call:
    call = begin(name, source)
    call.flags = _EXEC_INT8_ACTIVATIONS if int8_activations else 0
    return call


def _low_rank_fields(
    call: Call, low_rank: LowRank, rows: Operand, columns: int, backward: bool
) -> dict[str, int]:
    name, leading_name = ("down", "ld_down") if backward else ("up", "ld_up")
    if not isinstance(low_rank, tuple | list) or len(low_rank) != 2:
        raise ArgumentError(f"low_rank is not a pair; pass (low, {name})")
    low = call.matrix("low", low_rank[0], (rows.dtype,))
    factor, rank = call.matrix(name, low_rank[1], (rows.dtype,)), low.columns
    if low.rows != rows.rows:
        raise ArgumentError(f"low has {low.rows} rows; it needs {rows.rows}")
    if factor.shape != (needed := (rank, columns) if backward else (columns, rank)):
        raise ArgumentError(f"{name} has shape {list(factor.shape)}; it needs {list(needed)}")
    fields = {"low": low.address, "ld_low": low.leading, name: factor.address}
    return {"rank": rank, leading_name: factor.leading, **fields} if rank else {}


def _input_fields(
    call: Call,
    rows: Operand,
    weight: Weight4,
    bias: ArrayLike | None,
    low_rank: LowRank | None,
    backward: bool = False,
) -> dict[str, Any]:
    groups, n, k = (1, *weight.shape)[-3:]
    fields: dict[str, Any] = {"dtype": FLOATS[rows.dtype], "m": rows.rows, "n": n, "k": k}
    fields["weight"] = pack_weight(call, weight)
    if backward:
        fields.update(dy=rows.address, ld_dy=rows.leading)
    else:
        fields.update(x=rows.address, ld_x=rows.leading)
        fields["bias"] = call.optional("bias", bias, rows.dtype, groups * n)
    if low_rank is not None:
        fields.update(_low_rank_fields(call, low_rank, rows, k if backward else n, backward))
    return fields


def _offsets_fields(call: Call, offsets: ArrayLike, groups: int) -> dict[str, int]:
    address = call.read("offsets", offsets, ("int64",), groups + 1).address
    return {"groups": groups, "offsets": address}


def _product4(
    op: str,
    source: ArrayLike,
    weight: Weight4,
    bias: ArrayLike | None,
    offsets: ArrayLike | None,
    out: ArrayLike | None,
    int8_activations: bool,
    low_rank: LowRank | None = None,
) -> ArrayLike:
    grouped, backward = "grouped" in op, "backward" in op
    source_name, result_name = ("dy", "dx") if backward else ("x", "y")
    call = _begin_product(source_name, source, int8_activations)
    check_rank("weight", weight.shape, 3 if grouped else 2)
    groups, n, k = (1, *weight.shape)[-3:]
    rows = call.matrix(source_name, source, FLOATS, n if backward else k)
    fields = _input_fields(call, rows, weight, bias, low_rank, backward)
    shape = (*rows.shape[:-1], k if backward else n)
    if grouped:
        fields.update(_offsets_fields(call, offsets, groups))
    if grouped and out is None:
        result, fields[result_name] = call.zeros(shape, rows.dtype)
    else:
        result, fields[result_name] = call.result(out, shape, rows.dtype)
    call.run(op, **fields)
    return result


def matmul4(
    x: ArrayLike,
    weight: Weight4,
    bias: ArrayLike | None = None,
    *,
    out: ArrayLike | None = None,
    int8_activations: bool = False,
    low_rank: LowRank | None = None,
) -> ArrayLike:
    """x · Wᵀ + bias, for a weight of shape [n, k].

    `low_rank` is (low, up), and adds low · upᵀ. For LoRA they are x · Aᵀ times the scaling, and B.
    With `int8_activations`, x may be rounded to int8: faster, for a relative error up to 2e-2.
    """
    return _product4("matmul4", x, weight, bias, None, out, int8_activations, low_rank)


def matmul4_backward(
    dy: ArrayLike,
    weight: Weight4,
    *,
    out: ArrayLike | None = None,
    int8_activations: bool = False,
    low_rank: LowRank | None = None,
) -> ArrayLike:
    """dy · W: the gradient of matmul4's input.

    `low_rank` is (low, down), and adds low · down. For LoRA they are dy · B times the scaling, and
    A.
    """
    return _product4("matmul4_backward", dy, weight, None, None, out, int8_activations, low_rank)


class Multi:
    """The checked operands of matmul4_multi, and its results before it has run."""

    def __init__(
        self,
        x: ArrayLike,
        weights: Sequence[Weight4],
        biases: Sequence[ArrayLike | None] | None = None,
        low_ranks: Sequence[LowRank | None] | None = None,
        int8_activations: bool = False,
    ) -> None:
        count = len(weights)
        if count > MOST_PRODUCTS:
            raise ArgumentError(f"weights has {count} entries; use up to {MOST_PRODUCTS}")
        for name, given in (("biases", biases), ("low_ranks", low_ranks)):
            if given is not None and len(given) != count:
                raise ArgumentError(f"{name} has {len(given)} entries; it needs {count}")
        self.call = call = _begin_product("x", x, int8_activations)
        rows = call.matrix("x", x, FLOATS)
        self.results: list[ArrayLike] = []
        self._kept: list[tuple[bytes, dict[str, Any]]] = []
        for index, weight in enumerate(weights):
            check_rank(name := f"weights[{index}]", weight.shape, 2)
            if weight.shape[1] != rows.columns:
                shape = list(weight.shape)
                raise ArgumentError(f"{name} has shape {shape}; it needs {rows.columns} columns")
            bias = None if biases is None else biases[index]
            low_rank = None if low_ranks is None else low_ranks[index]
            fields = _input_fields(call, rows, weight, bias, low_rank)
            result, fields["y"] = call.empty((*rows.shape[:-1], weight.shape[0]), rows.dtype)
            self.results.append(result)
            self._kept.append((_native.pack_matmul4(**fields), fields))
        addresses = host_array("Q", [_native.address_of(packed) for packed, _ in self._kept])
        self._fields: dict[str, Any] = {"count": count, "products": addresses.tobytes()}

    def is_native(self) -> bool:
        """Whether the device's plugin has one kernel for it."""
        handle, threads = self.call.device.handle, self.call.threads
        return _native.query("matmul4_multi", handle, threads, **self._fields)[2]

    def run(self) -> tuple[ArrayLike, ...]:
        self.call.run("matmul4_multi", **self._fields)
        return tuple(self.results)


def matmul4_multi(
    x: ArrayLike,
    weights: Sequence[Weight4],
    biases: Sequence[ArrayLike | None] | None = None,
    *,
    int8_activations: bool = False,
    low_ranks: Sequence[LowRank | None] | None = None,
) -> tuple[ArrayLike, ...]:
    """matmul4 of one input with each of up to four weights, in one launch where a device can."""
    return Multi(x, weights, biases, low_ranks, int8_activations).run()


def matmul4_grouped(
    x: ArrayLike,
    weight: Weight4,
    offsets: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    out: ArrayLike | None = None,
    int8_activations: bool = False,
) -> ArrayLike:
    """Multiplies rows offsets[g] to offsets[g + 1] by group g of a [groups, n, k] weight.

    Rows in no group are zero, or stay as they were in `out`.
    """
    return _product4("matmul4_grouped", x, weight, bias, offsets, out, int8_activations)


def matmul4_grouped_backward(
    dy: ArrayLike,
    weight: Weight4,
    offsets: ArrayLike,
    *,
    out: ArrayLike | None = None,
    int8_activations: bool = False,
) -> ArrayLike:
    """The gradient of matmul4_grouped's input."""
    return _product4("matmul4_grouped_backward", dy, weight, None, offsets, out, int8_activations)


def gather_columns(
    x: ArrayLike,
    order: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    out: ArrayLike | None = None,
) -> ArrayLike:
    """x[..., order], for an int32 order that is as long as a row. GPTQ's act-order needs it.

    With offsets, as in matmul4_grouped, the order has a row for each group.
    """
    call = begin("x", x)
    rows = call.matrix("x", x, FLOATS)
    entries = call.read("order", order, ("int32",))
    check_rank("order", entries.shape, 1 if offsets is None else 2)
    if entries.columns != rows.columns:
        shape = list(entries.shape)
        raise ArgumentError(f"order has shape {shape}; it needs {rows.columns} columns")
    grouping = {} if offsets is None else _offsets_fields(call, offsets, entries.rows)
    if grouping and out is None:
        result, address = call.zeros(rows.shape, rows.dtype)
    else:
        result, address = call.result(out, rows.shape, rows.dtype)
    if entries.rows:
        call.run(
            "gather_columns",
            dtype=FLOATS[rows.dtype],
            m=rows.rows,
            columns=rows.columns,
            x=rows.address,
            ld_x=rows.leading,
            order=entries.address,
            y=address,
            **grouping,
        )
    return result


def matmul(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    layout: str = "nk",
    *,
    out: ArrayLike | None = None,
) -> ArrayLike:
    """x · wᵀ + bias for dense weights, or x · w + bias with layout "kn"."""
    call = begin("x", x)
    weights = call.matrix("w", w, FLOATS)
    check_rank("w", weights.shape, 2)
    n, k = weights.shape[::-1] if layout == "kn" else weights.shape
    rows = call.matrix("x", x, (weights.dtype,), k)
    bias_address = call.optional("bias", bias, rows.dtype, n)
    result, address = call.result(out, (*rows.shape[:-1], n), rows.dtype)
    call.run(
        "matmul",
        dtype=FLOATS[rows.dtype],
        layout=choose("layout", layout, _LAYOUTS),
        m=rows.rows,
        n=n,
        k=k,
        x=rows.address,
        ld_x=rows.leading,
        w=weights.address,
        ld_w=weights.leading,
        bias=bias_address,
        y=address,
    )
    return result
