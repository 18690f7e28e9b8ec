"""The choices that ``optimize`` keeps on disk."""

import hashlib
import json
import re
import subprocess
import sys

import jax
import jaxlib.version
import numpy as np
import pytest

import jaxops as jo
from jaxops._core import native
from jaxops._transforms.optimize import store
from jaxops._transforms.optimize.autotune import Outcome, Trial
from jaxops._transforms.optimize.program import Choice
from jaxops._transforms.optimize.scope import Scope
from jaxops._transforms.static import Static
from tests.support.compare import assert_close
from tests.support.meshes import mesh_of
from tests.support.plain_programs import WEIGHT, X, norm, uses_op, within_reach
from tests.support.processes import ROOT
from tests.support.rewriting import normals

pytestmark = [pytest.mark.usefixtures("own_cache"), pytest.mark.filterwarnings("error:jaxops")]
PROCESS = """
import jax, jax.numpy as jnp, jaxops as jo

@jo.optimize
def first_positive(x):
    jax.debug.callback(lambda: None)
    return jax.nn.relu(jnp.compress(x > 0, x, size=5))

print(first_positive(jnp.arange(1e4)))
"""


def stored_file(folder):
    (path,) = folder.glob("choices-v1/*")
    return path


def test_two_processes_write_at_once_and_a_third_does_not_autotune(own_cache):
    def start():
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", PROCESS], **pipes)

    outputs = [x.communicate() for x in [start(), start()]] + [start().communicate()]
    assert [out for out, _ in outputs] == ["[1. 2. 3. 4. 5.]\n"] * 3
    assert "autotunes" in outputs[0][1] + outputs[1][1]
    assert "jaxops" not in outputs[2][1]
    assert stored_file(own_cache).suffix == ".json"


def test_what_the_key_depends_on(clock, monkeypatch):
    def autotunes(function=norm, x=X):
        before = clock.runs
        jo.optimize(function)(x, WEIGHT)
        return clock.runs > before

    with jax.default_device(jax.devices("cpu")[0]):
        assert [autotunes(), autotunes(), autotunes(x=2 * X)] == [True, False, False]
        assert autotunes(x=X[:3])
        assert autotunes(x=X.astype("float16"))
        assert autotunes(lambda x, weight: 2 * norm(x, weight))
        for name in ("VERSION", "INSTRUCTION_SET"):
            monkeypatch.setattr(native, name, "another")
            assert autotunes()


def changed(**entries):
    return lambda text: json.dumps(json.loads(text) | entries).encode()


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[: len(text) // 2], "line"),
        (lambda _: b"", "line"),
        (lambda _: b"\xff\xfe\xfd", "ignores"),
        (lambda _: b"[" * 100_000, "ignores"),
        (lambda _: b"[1, 2]", "some other file"),
        (changed(format="else"), "some other file"),
        (changed(version=2), "version 2"),
        (changed(winner=0), "damaged"),
        (changed(trials=None), "damaged"),
    ],
)
def test_a_damaged_or_foreign_file_is_ignored_and_replaced(clock, own_cache, damage, reason):
    jo.optimize(norm)(X, WEIGHT)
    path = stored_file(own_cache)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match=reason):
        assert_close(jo.optimize(norm)(X, WEIGHT), norm(X, WEIGHT), 1e-5)
    assert uses_op(jo.optimize(norm), X, WEIGHT)
    assert clock.runs == 4


def test_the_choice_for_another_program_is_ignored(clock, own_cache):
    jo.optimize(norm)(X[:1], WEIGHT)
    other = stored_file(own_cache).rename(own_cache / "other")
    jo.optimize(norm)(X, WEIGHT)
    other.replace(stored_file(own_cache))
    with pytest.warns(UserWarning, match="another program"):
        jo.optimize(norm)(X, WEIGHT)


def test_a_choice_with_an_unknown_implementation_is_ignored(clock, own_cache):
    jo.optimize(norm)(X, WEIGHT)
    path = stored_file(own_cache)
    outcome = store.parse(path.read_bytes(), path.stem)
    outcome.choice.implementations.update(dict.fromkeys(outcome.choice.implementations, "by magic"))
    store.write(path.stem, outcome)
    with pytest.warns(UserWarning, match="does not fit"):
        jo.optimize(norm)(X, WEIGHT)


def test_a_folder_that_cannot_be_written(clock, own_cache):
    (own_cache / "choices-v1").write_text("in the way")
    with pytest.warns(UserWarning, match="cannot keep choices"):
        (function := jo.optimize(norm))(X, WEIGHT)
    assert uses_op(function, X, WEIGHT)


def test_a_file_of_version_1_opens_and_is_written_alike(own_cache):
    outcome = store.parse((ROOT / "tests/data/choice-1.json").read_bytes(), "key")
    assert outcome.choice == Choice(
        {"linear of bfloat16[1,8] bfloat16[9,8]": "native"}, "usual tiles"
    )
    assert [(x.seconds, x.failure) for x in outcome.trials] == [
        (None, "out of memory"),
        (0.5, None),
    ]
    assert outcome.is_complete
    store.write("key", outcome)
    assert stored_file(own_cache).read_bytes() == (ROOT / "tests/data/choice-1.json").read_bytes()


def test_the_names_of_our_functions_in_keys_stay_the_same():
    """A key covers the printed jaxpr, so renaming one of these makes stored choices unusable."""
    # Integers are searched in float64, and the distances are then rounded.
    x = np.zeros((8, 3), np.int32)
    search = Static.split("", (x,), {})[0].bind(lambda x: jo.knn(x, 2, mesh=mesh_of(rows=2)))
    names = set(re.findall(r"\bname=(\w+)", str(jax.make_jaxpr(jax.jit(search))(x))))
    assert names >= {"of_arrays", "_search_split", "search_blocks", "_differentiable", "_rounded"}


def store_as_autotuner_version_1(function, operands, signature):
    """Its key covered only the program with all its matches, the device and the versions."""
    jaxpr = jax.make_jaxpr(jax.jit(Static.split("", operands, {})[0].bind(function)))(*operands)
    (scope := Scope(jaxpr)).find_matches()
    text = f"{jaxpr}{[(x.signature, x.rewrite.fingerprint_data) for x in scope.matches()]}"
    fingerprint = hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", text).encode()).hexdigest()
    versions = native.VERSION, jax.__version__, jaxlib.version.__version__
    named = json.dumps([fingerprint, [native.INSTRUCTION_SET], versions]).encode()
    trials = [Trial(Choice({}), 1.0), Trial(Choice({signature: "native"}), 0.1)]
    store.write(hashlib.sha256(named).hexdigest(), Outcome(trials, 1, True))


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_an_earlier_choice_is_used_until_it_is_timed_again(device, clock, own_cache):
    store_as_autotuner_version_1(norm, (X, WEIGHT), "rms_norm of float32[4,64] float32[64]")
    before = (path := stored_file(own_cache)).read_bytes()
    clock.prices = {"rms_norm": 2}
    function = jo.optimize(norm)
    assert uses_op(function, X, WEIGHT)
    function(X, WEIGHT)
    assert not uses_op(lambda *xs: function(*xs), X, WEIGHT)
    assert path.read_bytes() == before


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_an_earlier_choice_that_is_unsound_does_not_run(device, clock):
    (x,) = normals((600, 3))
    store_as_autotuner_version_1(within_reach, (x,), "knn of float32[600,3] float32[600,3]")
    function = jo.optimize(within_reach)
    assert_close([jax.jit(function)(x), function(x)], [np.full(600, 8)] * 2)


@pytest.mark.filterwarnings("error:jaxops")
def test_a_choice_holds_no_code_and_so_opens_in_a_shared_folder(own_cache, clock):
    jo.optimize(norm)(X, WEIGHT)
    stored_file(own_cache).parent.chmod(0o777)
    before = clock.runs
    jo.optimize(norm)(X, WEIGHT)
    assert clock.runs == before
