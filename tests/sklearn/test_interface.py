"""Tests of all three estimators: scikit-learn's conventions, input types, and errors."""

import dataclasses
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.sharding import AxisType
from sklearn.utils.estimator_checks import check_estimator

import jaxops as jo
from jaxops._ops.umap.arguments import DEFAULT_RECALL
from jaxops.sklearn import UMAP, KNeighborsTransformer, NearestNeighbors
from tests.support.compare import assert_close, assert_same_bits
from tests.support.meshes import both_axis_types, mesh_of, put

# Small integers, which every dtype can represent.
X = np.random.default_rng(0).integers(30, size=(64, 9)).clip(10).astype(np.float32) - 10
ESTIMATORS = [UMAP, NearestNeighbors, KNeighborsTransformer]
each_estimator = pytest.mark.parametrize("cls", ESTIMATORS)


def make(cls):
    return UMAP(n_epochs=9, random_state=0) if cls is UMAP else cls()


def outputs(fitted, new):
    if isinstance(fitted, UMAP):
        return fitted.embedding_, fitted.transform(new).astype(np.float32)
    distances, indices = fitted.kneighbors(new)
    return distances.astype(np.float32), indices


def torch_tensor(x, **options):
    return pytest.importorskip("torch").tensor(x, **options)


class OnlyDLPack:
    """An array of some other library, on whichever device JAX uses."""

    def __init__(self, x):
        held = jnp.asarray(x)
        self.__dlpack__, self.__dlpack_device__ = held.__dlpack__, held.__dlpack_device__


INPUT_TYPES = {
    "list": np.ndarray.tolist,
    "float64": lambda x: x.astype(np.float64),
    "uint8": lambda x: x.astype(np.uint8),
    "big-endian Fortran": lambda x: np.asfortranarray(x, ">f4"),
    "bfloat16": lambda x: x.astype(jnp.bfloat16),
    "masked, with an empty mask": np.ma.masked_array,
    "jax": jnp.asarray,
    "jax bfloat16": lambda x: jnp.asarray(x, jnp.bfloat16),
    "frame": lambda x: pd.DataFrame(x).add_prefix("gene"),
    "nullable frame": lambda x: pd.DataFrame(x).astype("Int64"),
    "csr": scipy.sparse.csr_matrix,
    "coo array": scipy.sparse.coo_array,
    "DLPack": OnlyDLPack,
    "strided torch": lambda x: torch_tensor(x.repeat(2, axis=1), requires_grad=True)[:, ::2],
}


@pytest.mark.parametrize(
    "estimator",
    [UMAP(), NearestNeighbors(), KNeighborsTransformer(), NearestNeighbors(metric="precomputed")],
    ids=repr,
)
def test_check_estimator(estimator):
    results = check_estimator(estimator, on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 35


@each_estimator
@pytest.mark.parametrize("input_type", INPUT_TYPES)
def test_every_input_type_gives_the_same_result(device, cls, input_type):
    new, convert = X[:8] + 1, INPUT_TYPES[input_type]
    expected = outputs(make(cls).fit(X), new)
    assert_same_bits(outputs(make(cls).fit(convert(X)), convert(new)), expected)


@each_estimator
def test_a_cuda_tensor_stays_on_the_gpu(device, cls):
    if device.platform != "gpu" or not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU, and PyTorch with CUDA")
    tensor = torch_tensor(X, device="cuda")
    fitted = make(cls).fit(tensor)
    assert fitted._rows.values.devices() == {device}
    expected = outputs(make(cls).fit(X), X[1:])
    for new in (tensor[1:], torch_tensor(X[1:]).pin_memory()):  # The first is unaligned.
        assert_same_bits(outputs(fitted, new), expected)


@each_estimator
def test_sharded_rows(cls):
    with jax.default_device(jax.devices("cpu")[0]):
        fitted = make(cls).fit(put(X, mesh_of(AxisType.Explicit), "rows"))
        assert len(fitted._rows.values.addressable_shards[0].data) == 8
        expected = outputs(make(cls).fit(X), X[:5] + 1)
    for new in (X[:5] + 1, jax.device_put(X[:5] + 1, jax.devices("cpu")[3])):
        assert_same_bits(outputs(fitted, new), expected)


@each_estimator
@both_axis_types
def test_sparse_rows_under_a_current_mesh(cls, axis_type):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = outputs(make(cls).fit(X), X + 1)
    with jax.set_mesh(mesh_of(axis_type)):
        assert_same_bits(outputs(make(cls).fit(scipy.sparse.csr_matrix(X)), X + 1), expected)


@each_estimator
@pytest.mark.parametrize("convert", [np.array, torch_tensor], ids=["numpy", "torch"])
def test_the_fit_keeps_its_own_copy(cls, convert):
    rows = convert(X)
    fitted = make(cls).fit(rows)
    rows[:] = 0
    assert_same_bits(outputs(fitted, X + 1), outputs(make(cls).fit(X), X + 1))


def test_frames_keep_their_names():
    frame = pd.DataFrame(X, index=np.arange(64) * 2).add_prefix("gene")
    fitted = make(UMAP).set_output(transform="pandas")
    embedding = fitted.fit_transform(frame)
    assert embedding.columns.tolist() == ["umap0", "umap1"]
    assert embedding.index.equals(frame.index)
    assert_close(embedding.to_numpy(), fitted.embedding_)
    with pytest.raises(ValueError, match="feature names should match"):
        fitted.transform(frame[frame.columns[::-1]])


@each_estimator
@pytest.mark.parametrize(
    ("rows", "error", "pattern"),
    [
        (lambda: jnp.asarray(X).at[3, 3].set(np.nan), ValueError, "X contains NaN"),
        (lambda: jnp.asarray(X).at[3, 3].set(np.inf), ValueError, "X contains infinity"),
        (lambda: jnp.asarray(X[0]), ValueError, "Expected 2D array"),
        (lambda: jnp.asarray(X[:0]), ValueError, "0 sample"),
        (lambda: jnp.asarray(X * 1j), TypeError, "X.*complex64"),
        (lambda: torch_tensor(X).to_sparse(), TypeError, "cannot read this Tensor by DLPack"),
        (lambda: scipy.sparse.eye(10**4) * np.nan, ValueError, "X contains NaN"),
    ],
    ids=["NaN", "inf", "vector", "no rows", "complex", "sparse tensor", "sparse NaN"],
)
def test_bad_rows_raise_and_keep_the_previous_fit(device, cls, rows, error, pattern):
    fitted = make(cls).fit(X[:, :4])
    expected = outputs(fitted, X[:, 4:8])
    with pytest.raises(error, match=pattern):
        fitted.fit(rows())
    assert_same_bits(outputs(fitted, X[:, 4:8]), expected)


@each_estimator
@pytest.mark.parametrize(("scale", "fault"), [(1e300, "large"), (1e-200, "small")])
def test_rows_whose_squares_are_out_of_float64_range_raise(cls, scale, fault):
    with jax.enable_x64():
        on_device = jnp.asarray(x := X.astype(np.float64) * scale)
    for rows in (x, on_device, scipy.sparse.csr_matrix(x)):
        with pytest.raises(ValueError, match=f"too {fault} to square in float64; rescale"):
            make(cls).fit(rows)


@each_estimator
def test_masked_entries_are_missing(cls):
    masked = np.ma.masked_array(X.astype(int), mask=np.arange(X.size) == 30)
    with pytest.raises(ValueError, match="X contains NaN"):
        make(cls).fit(masked)
    with pytest.raises(ValueError, match="X contains NaN"):
        outputs(make(cls).fit(X), masked)


def test_umap_leaves_masked_rows_out_on_request_and_refuses_other_masked_input():
    hidden = np.arange(64) == 3
    masked = np.ma.masked_array(X, mask=np.broadcast_to(hidden[:, None], X.shape))
    embedding = make(UMAP).fit_transform(masked, ensure_all_finite=False)
    assert_same_bits(np.isnan(embedding).any(axis=1), hidden)
    with pytest.raises(ValueError, match="y holds missing values, in 1 masked"):
        make(UMAP).fit(X, np.ma.masked_array(np.arange(64) % 2, hidden))
    with pytest.raises(ValueError, match="init holds missing values"):
        UMAP(init=masked[:, :2]).fit(X)


UMAP_IGNORED = {
    **{"n_jobs": 1, "low_memory": False, "angular_rp_forest": True, "transform_queue_size": 8},
    **{"force_approximation_algorithm": True, "nearest_neighbor_backend": "pynndescent"},
    **{"dens_lambda": 1.0, "dens_frac": 0.0, "dens_var_shift": 0.2, "target_n_neighbors": 5},
}
NEIGHBORS_IGNORED = {"n_jobs": 4, "algorithm": "ball_tree", "leaf_size": 40}


@pytest.mark.parametrize(
    ("cls", "ignored"),
    [
        (UMAP, UMAP_IGNORED),
        (NearestNeighbors, NEIGHBORS_IGNORED),
        (KNeighborsTransformer, NEIGHBORS_IGNORED | {"algorithm": "kd_tree", "n_jobs": -2}),
    ],
)
def test_ignored_parameters_are_accepted_and_have_no_effect(cls, ignored):
    changed, plain = make(cls).set_params(**ignored).fit(X), make(cls).fit(X)
    assert_same_bits(outputs(changed, X[:8] + 1), outputs(plain, X[:8] + 1))


@each_estimator
@pytest.mark.parametrize("given", [{}, {"recall_target": 0.5}], ids=["default", "given"])
def test_the_recall_target_reaches_every_search(cls, given, recall_targets):
    outputs(make(cls).set_params(**given).fit(X), X[:8] + 1)
    default = DEFAULT_RECALL if cls is UMAP else 1
    assert recall_targets == [given.get("recall_target", default)] * (1 + (cls is UMAP))


@each_estimator
@pytest.mark.parametrize("target", [0, 1.5])
def test_a_recall_target_is_a_share(cls, target):
    with pytest.raises(ValueError, match=f"recall_target must be .*got {target}"):
        cls(recall_target=target).fit(X)


def test_the_call_that_bertopic_makes(device):
    model = UMAP(n_neighbors=15, n_components=5, min_dist=0.0, metric="cosine", low_memory=False)
    embedded = model.fit(X, y=None).transform(X)
    assert embedded.shape == (64, 5)
    assert_same_bits(embedded, model.embedding_)


@pytest.mark.parametrize(
    ("cls", "name"), [(cls, field.name) for cls in ESTIMATORS for field in dataclasses.fields(cls)]
)
def test_every_parameter_is_validated(cls, name):
    with pytest.raises((TypeError, ValueError), match=rf"sklearn.{cls.__name__}: .*\b{name}\b"):
        cls(**{name: "nonsense"}).fit(X)


def test_an_unsupported_value_names_its_parameter():
    with pytest.raises(ValueError, match=r"umato=True is not supported.*pass False"):
        UMAP(umato=True).fit(X)


def test_scikit_learn_is_optional():
    program = (
        "import sys, jaxops\n"
        "assert 'sklearn' not in sys.modules\n"
        "sys.modules['sklearn'] = None\n"
        "jaxops.sklearn"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'needs sklearn. Install it with pip install "jaxops[sklearn]"' in result.stderr
    assert jo.sklearn.UMAP is UMAP
