"""Products with 4-bit and dense weights. All but the last dimension of an input count as rows."""

from kbit._blockwise import Weight4, pack_weight
from kbit._errors import ArgumentError
from kbit._frameworks import begin
from kbit._types import FLOATS, ArrayLike, Shape, choose

_LAYOUTS = {"nk": 0, "kn": 1}
_EXEC_INT8_ACTIVATIONS = 1 << 3


def check_rank(name: str, shape: Shape, rank: int) -> None:
    if len(shape) != rank:
        raise ArgumentError(f"{name} has shape {list(shape)}; it needs {rank} dimensions")


def _product4(
    op: str,
    source: ArrayLike,
    weight: Weight4,
    bias: ArrayLike | None = None,
    offsets: ArrayLike | None = None,
    out: ArrayLike | None = None,
    int8_activations: bool = False,
) -> ArrayLike:
    grouped, backward = "grouped" in op, "backward" in op
    source_name, leading_name, result_name = (
        ("dy", "ld_dy", "dx") if backward else ("x", "ld_x", "y")
    )
    call = begin(source_name, source)
    call.flags = _EXEC_INT8_ACTIVATIONS if int8_activations else 0
    check_rank("weight", weight.shape, 3 if grouped else 2)
    groups, n, k = (1, *weight.shape)[-3:]
    rows = call.matrix(source_name, source, FLOATS, n if backward else k)
    fields: dict[str, int | bytes] = {
        source_name: rows.address,
        leading_name: rows.leading,
        "weight": pack_weight(call, weight),
    }
    if not backward:
        fields["bias"] = call.optional("bias", bias, rows.dtype, groups * n)
    shape = (*rows.shape[:-1], k if backward else n)
    if grouped:
        fields["groups"] = groups
        fields["offsets"] = call.read("offsets", offsets, ("int64",), groups + 1).address
    if grouped and out is None:
        result, fields[result_name] = call.zeros(shape, rows.dtype)
    else:
        result, fields[result_name] = call.result(out, shape, rows.dtype)
    call.run(op, dtype=FLOATS[rows.dtype], m=rows.rows, n=n, k=k, **fields)
    return result


def matmul4(
    x: ArrayLike,
    weight: Weight4,
    bias: ArrayLike | None = None,
    *,
    out: ArrayLike | None = None,
    int8_activations: bool = False,
) -> ArrayLike:
    """x · Wᵀ + bias, for a weight of shape [n, k].

    With `int8_activations`, a CPU may round x to int8: faster, for a relative error up to 2e-2.
    """
    return _product4("matmul4", x, weight, bias, None, out, int8_activations)


def matmul4_backward(dy: ArrayLike, weight: Weight4, *, out: ArrayLike | None = None) -> ArrayLike:
    """dy · W: the gradient of matmul4's input."""
    return _product4("matmul4_backward", dy, weight, out=out)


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
    dy: ArrayLike, weight: Weight4, offsets: ArrayLike, *, out: ArrayLike | None = None
) -> ArrayLike:
    """The gradient of matmul4_grouped's input."""
    return _product4("matmul4_grouped_backward", dy, weight, None, offsets, out)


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
