"""Validates and converts ``X`` and ``y``. Data that is already on a device stays there."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import sklearn
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from sklearn.utils.validation import check_array, check_non_negative, validate_data

from jaxops._core.batches import replicated, spec_of
from jaxops._core.checks import Checks
from jaxops._core.host_memory import require_host_bytes
from jaxops._core.narrowing import HostArray, in_native_order, magnitude
from jaxops._core.padding import capacity_for
from jaxops._ops.distances.metrics import AnyMetric, Metric
from jaxops._ops.distances.points import (
    check_float64_holds,
    check_squares,
    float32_if_lossless,
    is_64_bit_integer,
    may_round_off,
    shift_to_origin,
)
from jaxops._ops.knn.local import Search
from jaxops._ops.umap.weights import UNKNOWN_CLASS
from jaxops.sklearn._background import (
    default_device,
    in_slices,
    interruptibly,
    interruptibly_if_large,
    to_host,
)
from jaxops.sklearn._csr.rows import SparseRows, sparse_or_dense
from jaxops.sklearn._device_rows import DeviceRows, can_pad
from jaxops.sklearn._estimator import Estimator
from jaxops.sklearn._memory import search_dtype
from jaxops.sklearn._metrics import check_shape, check_values, needs_whole_rows
from jaxops.sklearn._programs import run
from jaxops.sklearn._streaming.host_rows import HostRows, check_finite

_DLPACK_HOSTS = (1, 3)  # kDLCPU, and kDLCUDAHost for pinned memory.
_XLA_BUFFER_ALIGNMENT = 256
_SLICE_ELEMENTS = 1 << 20


def read_rows(
    estimator: Estimator,
    rows: Any,
    search: Search,
    *,
    fitting: bool,
    fits: Callable[[jax.ShapeDtypeStruct], bool],
    prefer_float32: bool = False,
    finite: bool | str = True,
) -> tuple[Any, np.dtype[Any]]:
    """Returns the rows with their exact values, and the dtype for results computed from them.

    That dtype is float32 if it can represent every value of the input dtype, and float64 otherwise.
    The rows are converted to it, with two exceptions. Integers too large for float64 stay integers.
    With ``prefer_float32``, host rows become float32 if it can represent the values that occur.

    When ``fitting``, the rows are copied to ``DeviceRows``, since the caller may modify them later.
    Otherwise they stay where they are. Sparse precomputed distances stay a CSR matrix, because a
    missing entry means unknown rather than zero. Other sparse rows become ``SparseRows``, unless
    they are small or nearly full. Dense queries of such rows are returned on the host.

    A dense host array for which ``fits`` is false becomes ``HostRows``, and is neither converted
    nor copied. Its values are validated later, as they are streamed.
    """
    check = estimator._check
    check.choice("ensure_all_finite", str(finite), ("True", "False", "allow-nan"))
    parsed = search.metric
    # The columns of precomputed distances would need padding too.
    k = None if parsed == Metric.PRECOMPUTED else search.k

    queries_sparse_rows = not fitting and isinstance(estimator._rows, SparseRows)

    def streamed(x: Any) -> HostRows | None:
        if queries_sparse_rows or not _is_numeric_matrix(x):
            return None
        if fitting:
            check_shape(check, parsed, x.shape)  # `fits` may trace the metric.
        host = HostRows(check, x, parsed, is_training_data=fitting, finite=finite)

        def is_held() -> bool:
            dtype = search_dtype(host)
            return fits(jax.ShapeDtypeStruct(x.shape, dtype)) and host.host_can_convert(dtype)

        if is_held() or (prefer_float32 and host.narrow_if_lossless() and is_held()):
            return None
        return host

    with jax.enable_x64():
        rows = _from_dlpack(check, rows)
        if queries_sparse_rows and isinstance(rows, Array):
            rows = to_numpy(check, "X", rows)
        x: Any
        if isinstance(rows, Array):
            x = _check_on_device(check, rows)
        elif (x := streamed(rows)) is None:
            x = interruptibly_if_large(rows, lambda: _check_on_host(estimator, rows, finite))
            if not _is_numeric_matrix(rows):  # Only now is a data frame an array.
                x = streamed(x) or x
        if fitting or not _has_fitted_columns(estimator, rows):
            validate_data(estimator, rows, reset=fitting, skip_check_array=True)
        if fitting:
            check_shape(check, parsed, x.shape)
        if fitting and parsed == Metric.PRECOMPUTED and x.shape[0] != x.shape[1]:
            raise check.value_error(
                f"the precomputed X must be square, got shape {x.shape}; "
                "fit on the rows' distances to each other"
            )
        if isinstance(x, HostRows):
            return x, search_dtype(x.array)
        reader = _RowReader(check, parsed, dtype := search_dtype(x), fitting)
        if isinstance(x, Array):
            x = x if fitting else _to_devices_of(x, estimator._rows)
            return reader.from_device(x, finite, k), dtype
    fitted = None if fitting else estimator._rows
    x = interruptibly_if_large(x, lambda: reader.from_host(x, fitted, prefer_float32))
    return DeviceRows.copy_of(x, k) if fitting and isinstance(x, np.ndarray) else x, dtype


class _RowReader(NamedTuple):
    check: Checks
    metric: AnyMetric
    dtype: np.dtype[Any]
    fitting: bool

    def from_device(self, x: Array, finite: bool | str, k: int | None) -> Array | DeviceRows:
        dtype = x.dtype if self._moves_to_origin(x) else self.dtype
        is_plain = self.fitting and x.devices() == {default_device()}
        pads = is_plain and k is not None and can_pad(jax.ShapeDtypeStruct(x.shape, dtype), k)
        copy, *summary = run(
            _copy_and_summarize,
            x,
            dtype=dtype if self.fitting or dtype != x.dtype else None,
            padding=capacity_for(len(x)) - len(x) if pads else 0,
        )
        has_nan, has_inf, extremes = map(np.asarray, summary)
        check_finite(self.check, has_nan, has_inf, finite)
        self._check_range(extremes)
        may_round = may_round_off(self.metric, x.dtype) and not self._moves_to_origin(x)
        if needs_whole_rows(self.metric) or (may_round and magnitude(extremes) >= 2**53):
            self._as_floats(to_numpy(self.check, "X", x), prefer_float32=False)
        if not self.fitting:
            return x if copy is None else copy
        return DeviceRows.padded(copy, len(x)) if pads else DeviceRows.unpadded(copy)

    def from_host(self, x: Any, fitted: Any, prefer_float32: bool) -> Any:
        if scipy.sparse.issparse(x):
            x = scipy.sparse.csr_matrix(x, copy=True)
            x.sum_duplicates()
            x.data = self._as_floats(x.data, prefer_float32)
            if needs_whole_rows(self.metric):
                check_values(self.check, self.metric, scipy.sparse.linalg.norm(x, axis=1)[:, None])
            return x if self.metric == Metric.PRECOMPUTED else sparse_or_dense(x)
        x = in_native_order(x)
        # Integer training data is shifted to the origin only together with the new rows.
        fitted_on_integers = fitted is not None and is_64_bit_integer(fitted.dtype)
        if self._moves_to_origin(x) and (fitted_on_integers or magnitude(x) >= 2**53):
            check_float64_holds(self.check, *shift_to_origin([x]))
            return x
        return self._as_floats(x, prefer_float32)

    def _moves_to_origin(self, x: Any) -> bool:
        return is_64_bit_integer(x.dtype) and self.metric.traits.translation_invariant

    def _as_floats(self, values: HostArray, prefer_float32: bool) -> HostArray:
        if may_round_off(self.metric, values.dtype):
            check_float64_holds(self.check, values)
        values = float32_if_lossless(values) if prefer_float32 else values
        if values.dtype != np.float32:
            values = values.astype(self.dtype, copy=False)
        self._check_range(values)
        return values

    def _check_range(self, values: HostArray) -> None:
        check_values(self.check, self.metric, values)
        if self.metric == Metric.PRECOMPUTED:
            smallest = np.fmin.reduce(values, None, initial=0)
            check_non_negative(np.asarray(smallest), "precomputed distance matrix")
        elif self.fitting:
            check_squares(self.check, "X", self.metric, values)


def dense_copy(matrix: Any) -> HostArray:
    """For an estimator that cannot keep sparse rows sparse."""
    require_host_bytes(math.prod(matrix.shape) * matrix.dtype.itemsize, "A dense copy of X")
    return interruptibly(matrix.toarray)


def read_labels(check: Checks, y: Any, rows: int) -> np.ndarray[Any, Any]:
    """Encodes the classes as integers from 0. ``UNKNOWN_CLASS`` is kept as it is."""
    labels = to_numpy(check, "y", y)
    if isinstance(y, list | tuple) and labels.dtype.kind in "SU":
        labels = np.array(y, object)  # NumPy has turned any -1 among them into text.
    if labels.shape not in ((rows,), (rows, 1)):
        raise check.value_error(
            f"y must have shape {(rows,)}, got {labels.shape}; give one class for each row"
        )
    labels = labels.ravel()
    try:
        known = labels != UNKNOWN_CLASS
        classes, numbers = np.unique(labels[known], return_inverse=True)
        is_valid = not any(name is None or name != name for name in classes)
    except TypeError:
        is_valid = False
    if not is_valid:
        raise check.value_error(
            "y holds missing values, or classes of mixed types; mark an unknown class with -1"
        )
    numbered = np.full(rows, UNKNOWN_CLASS, np.int32)
    numbered[known] = numbers
    return numbered


def to_numpy(check: Checks, name: str, value: Any) -> np.ndarray[Any, Any]:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise check.value_error(
            f"{name} holds missing values, in {np.ma.count_masked(value)} masked entries; "
            "fill them, in y with -1 for an unknown class"
        )
    with jax.enable_x64():
        value = _from_dlpack(check, value)
    if isinstance(value, Array):
        value = to_host(run(replicated, value) if any(spec_of(value)) else _awaited(value))
    return _upcast_ml_dtypes(in_native_order(np.asarray(value)))


def _awaited(x: Array) -> Array:
    """The process aborts if NumPy reads a result whose program then fails."""
    return interruptibly(x.block_until_ready)


def _upcast_ml_dtypes(x: HostArray) -> HostArray:
    return x.astype(np.float32) if _is_ml_dtype(x.dtype) else x


def _is_ml_dtype(dtype: np.dtype[Any]) -> bool:
    """NumPy and scikit-learn do not see bfloat16 and the 8-bit floats as numbers."""
    return dtype.isbuiltin == 2 and jnp.issubdtype(dtype, jnp.number)


def _from_dlpack(check: Checks, value: Any) -> Any:
    if isinstance(value, np.ndarray | Array) or not hasattr(value, "__dlpack__"):
        return value
    try:
        # PyTorch cannot export a tensor that requires grad, and JAX cannot import a strided one.
        contiguous = value.detach().contiguous() if hasattr(value, "detach") else value
        x = jnp.from_dlpack(contiguous)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise check.type_error(
            f"cannot read this {type(value).__name__} by DLPack ({error}); "
            "pass a dense, contiguous one on a device that JAX has, or a NumPy array"
        ) from error
    # An imported array is committed to its device, which would keep the work off the GPU.
    if contiguous.__dlpack_device__()[0] in _DLPACK_HOSTS:
        return np.asarray(x)
    # XLA rejects unaligned buffers, and a slice may be unaligned.
    is_aligned = x.unsafe_buffer_pointer() % _XLA_BUFFER_ALIGNMENT == 0
    return x if is_aligned else jax.device_put(x, may_alias=False)


def _to_devices_of(x: Array, fitted: Any) -> Array:
    """Moves ``x`` to the devices of the training data, if both are committed to different ones."""
    fitted = fitted.values if isinstance(fitted, DeviceRows) else fitted
    if not (isinstance(fitted, Array) and fitted.committed and x.committed):
        return x
    if x.devices() == fitted.devices():
        return x
    sharding = fitted.sharding
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=PartitionSpec())
    return jax.device_put(x, sharding)


def _has_fitted_columns(estimator: Estimator, x: Any) -> bool:
    """The common case of scikit-learn's check, which takes a tenth of the time of one query."""
    is_unnamed = isinstance(x, np.ndarray) and not hasattr(estimator, "feature_names_in_")
    return is_unnamed and x.shape[1] == estimator.n_features_in_


def _is_numeric_matrix(x: Any) -> bool:
    if not isinstance(x, np.ndarray) or isinstance(x, np.matrix) or x.ndim != 2 or x.size == 0:
        return False
    return x.dtype.kind in "biuf" or _is_ml_dtype(x.dtype)


def _check_on_device(check: Checks, x: Array) -> Array:
    if x.ndim != 2 or x.size == 0:
        check_array(np.broadcast_to(0, x.shape), input_name="X")  # Raises sklearn's own error.
    return x if x.dtype == jnp.bool_ else check.numbers("X", x)


def _check_on_host(estimator: Estimator, x: Any, finite: bool | str) -> Any:
    if isinstance(x, np.ndarray):
        x = _upcast_ml_dtypes(x)
        if np.ma.is_masked(x):
            x = x.astype(np.promote_types(x.dtype, np.float32)).filled(np.nan)
        if _is_numeric_matrix(x) and _is_finite(np.asarray(x)):
            return np.asarray(x)
    with sklearn.config_context(assume_finite=False):
        return check_array(
            x, accept_sparse="csr", ensure_all_finite=finite, estimator=estimator, input_name="X"
        )


def _is_finite(x: HostArray) -> bool:
    """Several times as fast as scikit-learn's test, which takes longer than a fit on a GPU."""
    if x.dtype.kind != "f" or x.size <= _SLICE_ELEMENTS:
        return x.dtype.kind != "f" or bool(np.isfinite(x).all())
    x = x.T if x.flags.f_contiguous else x
    step = max(_SLICE_ELEMENTS // x.shape[1], 1)
    return in_slices(lambda rows: bool(np.isfinite(x[rows]).all()), len(x), step)


def _copy_and_summarize(
    x: Array, *, dtype: np.dtype[Any] | None, padding: int
) -> tuple[Array | None, Array, Array, Array]:
    """Returns a copy in ``dtype`` (if given), flags for NaN and inf, and the min and max."""
    copy = None if dtype is None else jnp.array(x, dtype)
    if copy is not None and padding:
        copy = jnp.pad(copy, ((0, padding), (0, 0)))
    extremes = jnp.stack([jnp.nanmin(x), jnp.nanmax(x)]).astype(np.float64)
    return copy, jnp.isnan(x).any(), jnp.isinf(x).any(), extremes
