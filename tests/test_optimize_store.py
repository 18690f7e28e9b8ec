"""The choices that ``optimize`` keeps on disk."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxops as jo
from jaxops import _native
from jaxops._optimize import store
from jaxops._optimize.program import Choice
from tests.compare import assert_close
from tests.test_optimize import WEIGHT, X, norm, runs_ours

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


def test_two_processes_write_at_once_and_a_third_searches_nothing(own_cache):
    def start():
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", PROCESS], **pipes)

    outputs = [x.communicate() for x in [start(), start()]] + [start().communicate()]
    assert [out for out, _ in outputs] == ["[1. 2. 3. 4. 5.]\n"] * 3
    assert "searches" in outputs[0][1] + outputs[1][1]
    assert "jaxops" not in outputs[2][1]
    assert stored_file(own_cache).suffix == ".json"


def test_what_makes_another_choice(clock, monkeypatch):
    def searches(function=norm, x=X):
        before = clock.runs
        jo.optimize(function)(x, WEIGHT)
        return clock.runs > before

    with jax.default_device(jax.devices("cpu")[0]):
        assert [searches(), searches(), searches(x=2 * X)] == [True, False, False]
        assert searches(x=X[:3])
        assert searches(x=X.astype("float16"))
        assert searches(lambda x, weight: 2 * norm(x, weight))
        for name in ("VERSION", "INSTRUCTION_SET"):
            monkeypatch.setattr(_native, name, "another")
            assert searches()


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
    assert runs_ours(jo.optimize(norm), X, WEIGHT)
    assert clock.runs == 4


def test_the_choice_for_another_program_is_ignored(clock, own_cache):
    jo.optimize(norm)(X[:1], WEIGHT)
    other = stored_file(own_cache).rename(own_cache / "other")
    jo.optimize(norm)(X, WEIGHT)
    other.replace(stored_file(own_cache))
    with pytest.warns(UserWarning, match="another program"):
        jo.optimize(norm)(X, WEIGHT)


def test_a_choice_that_names_no_known_way_is_ignored(clock, own_cache):
    jo.optimize(norm)(X, WEIGHT)
    path = stored_file(own_cache)
    outcome = store.parse(path.read_bytes(), path.stem)
    outcome.choice.ways.update(dict.fromkeys(outcome.choice.ways, "by magic"))
    store.write(path.stem, outcome)
    with pytest.warns(UserWarning, match="does not fit"):
        jo.optimize(norm)(X, WEIGHT)


def test_a_folder_that_cannot_be_written(clock, own_cache):
    (own_cache / "choices-v1").write_text("in the way")
    with pytest.warns(UserWarning, match="cannot keep choices"):
        (function := jo.optimize(norm))(X, WEIGHT)
    assert runs_ours(function, X, WEIGHT)


def test_a_file_of_version_1_opens():
    outcome = store.parse((Path(__file__).parent / "data/choice-1.json").read_bytes(), "key")
    assert outcome.choice == Choice(
        {"linear of bfloat16[1,8] bfloat16[9,8]": "native"}, "usual tiles"
    )
    assert [(x.seconds, x.fault) for x in outcome.trials] == [(None, "out of memory"), (0.5, None)]
    assert outcome.is_complete
