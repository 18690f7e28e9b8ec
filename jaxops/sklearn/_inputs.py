"""Reads what users pass as ``X`` and ``y``, and leaves on a device what is already there."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from sklearn.utils.validation import check_array, check_non_negative, validate_data

from jaxops._batches import whole
from jaxops._checks import Checks
from jaxops._umap.weights import UNKNOWN_CLASS
from jaxops.sklearn._estimator import Estimator
from jaxops.sklearn._sparse import densify

_DLPACK_HOSTS = (1, 3)  # kDLCPU, and kDLCUDAHost for pinned memory.
_ALIGNMENT = 256


def read_rows(
    estimator: Estimator,
    rows: Any,
    metric: str,
    *,
    fitting: bool,
    narrow: bool = False,
    finite: bool | str = True,
) -> tuple[Any, np.dtype[Any]]:
    """The rows as a JAX array of floats, and the dtype in which results of them are returned.

    That is float32 if it holds their values, and otherwise float64. With ``narrow`` the array is
    float32 all the same. Sparse precomputed distances stay a CSR matrix, since a distance that is
    not stored is unknown rather than zero.
    """
    check = estimator._check
    with jax.enable_x64():
        x = _from_dlpack(check, rows)
        if isinstance(x, Array):
            x = _check_on_device(check, x)
            validate_data(estimator, x, reset=fitting, skip_check_array=True)
            x = x if fitting else _beside(x, estimator._rows)
        else:
            options = {"accept_sparse": "csr", "ensure_all_finite": finite}
            x = validate_data(estimator, x, reset=fitting, **options)
        if fitting and metric == "precomputed" and x.shape[0] != x.shape[1]:
            raise check.value_error(
                f"the precomputed X must be square, got shape {x.shape}; "
                "fit on the rows' distances to each other"
            )
        exact = np.dtype(np.float32 if x.dtype.itemsize < 4 or x.dtype == "f" else np.float64)
        dtype = np.dtype(np.float32) if narrow else exact
        if scipy.sparse.issparse(x) and metric == "precomputed":
            x = scipy.sparse.csr_matrix(x, dtype=dtype, copy=True)
            x.sum_duplicates()
            values = x.data
        else:
            if scipy.sparse.issparse(x):
                x = densify(check, x, dtype)
            with np.errstate(over="ignore"):
                # What is fitted is copied, since its owner may go on to change it.
                values = x = (jnp.array if fitting else jnp.asarray)(x, dtype)
        _check_values(estimator, values, finite, metric)
    return x, exact


def read_labels(check: Checks, y: Any, rows: int) -> np.ndarray[Any, Any]:
    """Numbers the classes from 0. The unknown class stays as it is."""
    labels = to_numpy(check, y)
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
        is_whole = not any(name is None or name != name for name in classes)
    except TypeError:
        is_whole = False
    if not is_whole:
        raise check.value_error(
            "y holds missing values, or classes of mixed types; mark an unknown class with -1"
        )
    numbered = np.full(rows, UNKNOWN_CLASS, np.int32)
    numbered[known] = numbers
    return numbered


def to_numpy(check: Checks, value: Any) -> np.ndarray[Any, Any]:
    with jax.enable_x64():
        value = _from_dlpack(check, value)
        return np.asarray(whole(value) if isinstance(value, Array) else value)


def _from_dlpack(check: Checks, value: Any) -> Any:
    if isinstance(value, np.ndarray | Array) or not hasattr(value, "__dlpack__"):
        return value
    try:
        # PyTorch exports nothing that has a gradient, and JAX imports nothing that has gaps.
        compact = value.detach().contiguous() if hasattr(value, "detach") else value
        x = jnp.from_dlpack(compact)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise check.type_error(
            f"cannot read this {type(value).__name__} by DLPack ({error}); "
            "pass a dense, contiguous one on a device that JAX has, or a NumPy array"
        ) from error
    # An import is tied to its device, and would keep the work on the CPU where there is a GPU.
    if compact.__dlpack_device__()[0] in _DLPACK_HOSTS:
        return jnp.asarray(np.asarray(x))
    # XLA refuses an unaligned buffer, as that of a slice may be.
    return jax.device_put(x, may_alias=False) if x.unsafe_buffer_pointer() % _ALIGNMENT else x


def _beside(x: Array, fitted: Any) -> Array:
    """Moves ``x`` to the devices of the fitted rows, if each is tied to its own."""
    if not (isinstance(fitted, Array) and fitted.committed and x.committed):
        return x
    if x.devices() == fitted.devices():
        return x
    there = fitted.sharding
    return jax.device_put(
        x, there.update(spec=PartitionSpec()) if isinstance(there, NamedSharding) else there
    )


def _check_on_device(check: Checks, x: Array) -> Array:
    if x.ndim != 2 or x.size == 0:
        check_array(np.broadcast_to(0, x.shape), input_name="X")  # Raises, in the usual words.
    return x if x.dtype == jnp.bool_ else check.numbers("X", x)


def _check_values(estimator: Estimator, values: Any, finite: bool | str, metric: str) -> None:
    estimator._check.choice("ensure_all_finite", str(finite), ("True", "False", "allow-nan"))
    if values.size == 0:
        return
    has_nan, has_inf, least = _survey(values)
    if (has_inf and finite) or (has_nan and finite is True):
        problem = "NaN" if has_nan else f"infinity or a value too large for {values.dtype}"
        raise estimator._check.value_error(f"X contains {problem}; drop or fill those rows")
    if metric == "precomputed":
        check_non_negative(np.asarray(least), "precomputed distance matrix")


@jax.jit
def _survey(values: Array) -> tuple[Array, Array, Array]:
    return jnp.isnan(values).any(), jnp.isinf(values).any(), jnp.nanmin(values)
