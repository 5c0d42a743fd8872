"""LLM.int8. All but the last dimension of an input count as rows."""

from kbit._frameworks import Call, Operand, begin
from kbit._matmul import check_rank
from kbit._types import FLOATS, ArrayLike, choose, float_name

_AXES = {"row": 0, "column": 1}


def _scale_count(matrix: Operand, per: str) -> int:
    return choose("per", per, {"row": matrix.rows, "column": matrix.columns})


def _input_fields(rows: Operand, threshold: float) -> dict[str, float]:
    return {
        "dtype": FLOATS[rows.dtype],
        "rows": rows.rows,
        "columns": rows.columns,
        "threshold": threshold,
        "x": rows.address,
        "ld_x": rows.leading,
    }


def int8_quantize(
    x: ArrayLike, threshold: float = 0.0, per: str = "row"
) -> tuple[ArrayLike, ArrayLike, ArrayLike | None]:
    """Gives (codes, absmax, outliers), with one absmax per "row" or "column".

    With a threshold, `outliers` is 1 for each column that holds a value that large; else None.
    """
    call = begin("x", x)
    rows = call.matrix("x", x, FLOATS)
    codes, codes_address = call.empty(rows.shape, "int8")
    absmax, absmax_address = call.empty((_scale_count(rows, per),), "float32")
    outliers, outliers_address = call.empty((rows.columns,), "uint8") if threshold else (None, 0)
    call.run(
        "int8_quantize",
        axis=_AXES[per],
        codes=codes_address,
        absmax=absmax_address,
        outliers=outliers_address,
        **_input_fields(rows, threshold),
    )
    return codes, absmax, outliers


def int8_outliers(x: ArrayLike, threshold: float) -> ArrayLike:
    """1 for each column that holds a value with |x| >= threshold, and 0 for the others."""
    call = begin("x", x)
    rows = call.matrix("x", x, FLOATS)
    outliers, address = call.empty((rows.columns,), "uint8")
    call.run("int8_outliers", outliers=address, **_input_fields(rows, threshold))
    return outliers


def int8_dequantize(
    codes: ArrayLike,
    absmax: ArrayLike,
    dtype: object = "float32",
    per: str = "row",
    *,
    out: ArrayLike | None = None,
) -> ArrayLike:
    """codes * absmax / 127."""
    call = begin("codes", codes)
    name = float_name(dtype)
    rows = call.matrix("codes", codes, ("int8",))
    scales = call.read("absmax", absmax, ("float32",), _scale_count(rows, per))
    result, address = call.result(out, rows.shape, name)
    call.run(
        "int8_dequantize",
        dtype=FLOATS[name],
        axis=_AXES[per],
        rows=rows.rows,
        columns=rows.columns,
        codes=rows.address,
        ld_codes=rows.leading,
        absmax=scales.address,
        y=address,
    )
    return result


def _read_weights(call: Call, w: ArrayLike) -> Operand:
    weights = call.matrix("w", w, ("int8",))
    check_rank("w", weights.shape, 2)
    return weights


def _product_fields(rows: Operand, weights: Operand) -> dict[str, int]:
    return {
        "m": rows.rows,
        "n": weights.rows,
        "k": weights.columns,
        "x": rows.address,
        "ld_x": rows.leading,
        "w": weights.address,
        "ld_w": weights.leading,
    }


def int8_matmul(x: ArrayLike, w: ArrayLike, *, out: ArrayLike | None = None) -> ArrayLike:
    """x · wᵀ, exactly, as int32."""
    call = begin("x", x)
    weights = _read_weights(call, w)
    rows = call.matrix("x", x, ("int8",), weights.columns)
    result, address = call.result(out, (*rows.shape[:-1], weights.rows), "int32")
    call.run("int8_matmul", product=address, **_product_fields(rows, weights))
    return result


def int8_rescale(
    product: ArrayLike,
    x_absmax: ArrayLike,
    w_absmax: ArrayLike,
    bias: ArrayLike | None = None,
    dtype: object = "float32",
    *,
    out: ArrayLike | None = None,
) -> ArrayLike:
    """product[i, j] * x_absmax[i] * w_absmax[j] / 127² + bias[j]."""
    call = begin("product", product)
    name = float_name(dtype)
    rows = call.matrix("product", product, ("int32",))
    inputs = {
        "x_absmax": call.read("x_absmax", x_absmax, ("float32",), rows.rows).address,
        "w_absmax": call.read("w_absmax", w_absmax, ("float32",), rows.columns).address,
        "bias": call.optional("bias", bias, name, rows.columns),
    }
    result, address = call.result(out, rows.shape, name)
    call.run(
        "int8_rescale",
        dtype=FLOATS[name],
        m=rows.rows,
        n=rows.columns,
        product=rows.address,
        ld_product=rows.leading,
        y=address,
        **inputs,
    )
    return result


def int8_linear(
    x: ArrayLike,
    w: ArrayLike,
    w_absmax: ArrayLike,
    bias: ArrayLike | None = None,
    threshold: float = 0.0,
    *,
    out: ArrayLike | None = None,
) -> ArrayLike:
    """The whole layer on float `x`. Its outlier columns are multiplied in floating point."""
    call = begin("x", x)
    weights = _read_weights(call, w)
    rows = call.matrix("x", x, FLOATS, weights.columns)
    fields = _product_fields(rows, weights)
    fields["w_absmax"] = call.read("w_absmax", w_absmax, ("float32",), weights.rows).address
    fields["bias"] = call.optional("bias", bias, rows.dtype, weights.rows)
    result, address = call.result(out, (*rows.shape[:-1], weights.rows), rows.dtype)
    call.run("int8_linear", dtype=FLOATS[rows.dtype], threshold=threshold, y=address, **fields)
    return result
