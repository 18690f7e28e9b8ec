"""The results of ``optimize`` and ``fuse`` can be pickled, copied and used as methods."""

import copy
import inspect
import pickle
import subprocess
import sys

import numpy as np
import pytest

import jaxops as jo
from tests.support.compare import assert_close
from tests.support.plain_programs import WEIGHT, X, norm, uses_op

pytestmark = [pytest.mark.usefixtures("own_cache"), pytest.mark.filterwarnings("error:jaxops")]
each_transform = pytest.mark.parametrize("transform", [jo.optimize, jo.fuse])
IN_MAIN = """
import pickle, sys, cloudpickle, jax.numpy as jnp, jaxops as jo

@jo.optimize
def doubled(x):
    return 2 * x

assert pickle.loads(pickle.dumps(doubled))(jnp.ones(())) == doubled(jnp.ones(())) == 2
sys.stdout.buffer.write(cloudpickle.dumps(doubled))
"""


@jo.optimize
def optimized(x, weight):
    return norm(x, weight)


@jo.fuse
def fused(x, weight):
    return norm(x, weight)


@pytest.mark.parametrize("function", [optimized, fused, jo.optimize(norm), jo.fuse(norm)])
def test_pickle_and_deepcopy_after_a_call(clock, function):
    function(X, WEIGHT)
    runs = clock.runs
    for other in (pickle.loads(pickle.dumps(function)), copy.deepcopy(function)):
        assert_close(other(X, WEIGHT), norm(X, WEIGHT), 1e-5)
    assert clock.runs == runs


@each_transform
def test_a_big_endian_argument_after_a_native_one(transform):
    function, x = transform(lambda x: 2 * x), np.float32([1, 2, 3])
    for dtype in ("<f4", ">f4"):
        assert_close(function(x.astype(dtype)), 2 * x)


def test_cloudpickle_keeps_the_options_and_finds_the_stored_choice(clock, capsys):
    cloudpickle = pytest.importorskip("cloudpickle")
    (function := jo.optimize(lambda x: norm(x, WEIGHT), progress=False))(X)
    other = pickle.loads(cloudpickle.dumps(function))
    assert uses_op(other, X)
    assert "Winner" in jo.explain(other, X)
    assert clock.runs == 2
    assert_close(other(X[:1]), norm(X[:1], WEIGHT), 1e-5)
    assert not capsys.readouterr().err


def test_a_function_of_a_script_reaches_another_process():
    pytest.importorskip("cloudpickle")
    sent = subprocess.run([sys.executable, "-c", IN_MAIN], capture_output=True, check=True).stdout
    assert_close(pickle.loads(sent)(X), 2 * X)


@each_transform
def test_as_a_method(transform):
    class Scaler:
        by = 3

        @transform
        def scaled(self, x):
            """Scales."""
            return self.by * x

    assert_close(Scaler().scaled(X), 3 * X)
    assert list(inspect.signature(Scaler().scaled).parameters) == ["x"]
    assert (Scaler.scaled.__name__, Scaler.scaled.__doc__) == ("scaled", "Scales.")
