"""Long calls: progress, cancellation, running out of memory, and the program cache."""

import _thread
import gc
import io
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxops as jo
from jaxops._core import host_memory, native
from jaxops.sklearn import UMAP, KNeighborsTransformer, NearestNeighbors, _programs
from tests.support.compare import assert_same_bits
from tests.support.interrupts import interrupted_within

ENDLESS = 2**31 - 1
X = np.random.default_rng(0).normal(size=(150, 6)).astype(np.float32)


pytestmark = pytest.mark.usefixtures("ctrl_c_is_handled")


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def test_ctrl_c_cancels_a_layout_and_keeps_the_previous_fit(device):
    model = UMAP(n_epochs=12, random_state=0).fit(X)
    expected = model.embedding_, model.graph_.toarray(), model.transform(X[:8] + 1)
    with interrupted_within("layout"):
        model.set_params(n_epochs=ENDLESS).fit(X[:, :4])
    found = model.embedding_, model.graph_.toarray(), model.transform(X[:8] + 1)
    assert_same_bits(found, expected)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_ctrl_c_cancels_a_search_and_keeps_the_previous_fit(device, metric):
    model = KNeighborsTransformer(metric=metric).fit(X)
    expected = model.kneighbors()
    with interrupted_within("knn"):
        model.fit_transform(normal(700_000 if device.platform == "cpu" else 12_000_000, 40))
    assert_same_bits(model.kneighbors(), expected)


def test_ctrl_c_cancels_a_sharded_search_on_every_device():
    mesh = jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])
    x = jax.device_put(normal(700_000, 40), jax.NamedSharding(mesh, jax.P("rows")))
    with interrupted_within("knn"):
        NearestNeighbors().fit(x).kneighbors()


def test_ctrl_c_leaves_the_work_of_other_threads_alone(device):
    def fit():
        return UMAP(n_epochs=12, random_state=0, verbose=True).fit_transform(X)

    def fit_after_the_stop():
        while native.cancellation_token(0).op != "jaxops_layout":
            time.sleep(0.001)
        return fit()

    expected = fit()
    with ThreadPoolExecutor(1) as pool, interrupted_within("layout"):
        other = pool.submit(fit_after_the_stop)
        UMAP(n_epochs=ENDLESS).fit(X)
    assert_same_bits(other.result(), expected)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_during_a_garbage_collection_is_not_lost():
    def press(*_):
        gc.callbacks.remove(press)
        signal.raise_signal(signal.SIGINT)

    def traced(x):
        gc.callbacks.append(press)
        gc.collect()
        return x

    with pytest.raises(KeyboardInterrupt):
        _programs.run(traced, X)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_bar_moves_within_a_stage():
    class Screen(io.StringIO):
        def write(self, text):
            positions.update(re.findall(r"(1\.\d+)/2.*layout", text))
            if len(positions) > 3 and not pressed:
                pressed.append(_thread.interrupt_main())

    positions, pressed = set(), []
    # An endless layout moves only in the last digits.
    options = {"file": Screen(), "bar_format": "{n:.12f}/{total}{postfix}"}
    with pytest.raises(KeyboardInterrupt):
        UMAP(n_epochs=ENDLESS, init="random", verbose=True, tqdm_kwds=options).fit(X)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((12_000, 64), {}),
        ((60_000, 3), {"n_neighbors": 30}),
        ((3000, 300), {"n_neighbors": 150}),
    ],
    ids=["filter", "tree", "scan"],
)
def test_time_slicing_does_not_change_a_search(device, shape, options):
    x = normal(shape[0] * (1 if device.platform == "cpu" else 40), shape[1])
    x[1000::3] = x[0]  # The filter leaves these to the scan.
    searcher = NearestNeighbors(**options).fit(x)
    distances, indices = searcher.kneighbors()
    assert_same_bits((distances, np.int32(indices)), jo.knn(x, searcher.n_neighbors))


def test_time_slicing_does_not_change_a_umap(device):
    x = normal(12_000 if device.platform == "cpu" else 1_500_000, 3)
    model = UMAP(n_components=5, n_epochs=120, random_state=0, transform_seed=0).fit(x)
    embedding = jo.umap(x, jax.random.key(0), n_components=5, n_epochs=120)
    embedded = jo.umap_transform(x + 0.01, x, embedding, jax.random.key(0), n_epochs=120)
    assert_same_bits([model.embedding_, model.transform(x + 0.01)], [embedding, embedded])


@pytest.mark.parametrize(
    "op",
    [
        lambda x: jo.knn(x[0, :, 0], 5, metric="manhattan").indices,
        lambda x: jo.dot_product_attention(x, x, x),
    ],
    ids=["knn", "attention"],
)
def test_a_long_op_on_a_cpu_is_dispatched_asynchronously(op):
    x = jax.device_put(normal(1, 6000, 1, 64), jax.devices("cpu")[0])
    compiled = jax.jit(op).lower(x).compile()
    # XLA's rule for running a program on the calling thread.
    assert compiled.cost_analysis()["flops"] >= 1000
    assert not all(compiled(x).is_ready() for _ in range(3))


def test_small_batches_share_programs_and_keep_their_results(device):
    model, searcher = UMAP(n_epochs=12, random_state=0).fit(X), NearestNeighbors().fit(X)
    new = X[:8] + 1
    embedded, found = model.transform(new), searcher.kneighbors(new)
    compiled = _programs._program.cache_info().misses
    for rows in (5, 6, 7):
        assert_same_bits(model.transform(new[:rows]), embedded[:rows])
        assert_same_bits(searcher.kneighbors(new[:rows]), [part[:rows] for part in found])
    assert _programs._program.cache_info().misses == compiled


def test_old_programs_are_freed(device):
    def search(sizes):
        for k in sizes:
            NearestNeighbors(n_neighbors=k).fit(X).kneighbors()
        return len(device.client.live_executables())

    full = search(range(10, 11 + _programs.MAX_PROGRAMS))
    assert search(range(60, 66)) <= full


OUT_OF_MEMORY = """
import resource, numpy as np
from jaxops._core import host_memory
from jaxops.sklearn import UMAP
x = np.random.default_rng(0).normal(size=(100_000, 3)).astype(np.float32)
model = UMAP(n_epochs=3).fit(x[:100])
before = model.embedding_
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 3 * 10**9, -1))
host_memory.free_host_bytes = lambda: 1 << 60  # So that the allocation itself fails.
try:
    model.set_params(n_components=20_000).fit(x)
except MemoryError:
    assert model.embedding_ is before and model.transform(x[:3]).shape == (3, 2)
    print("intact")
"""


def test_a_failed_allocation_raises_and_keeps_the_previous_fit(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    result = subprocess.run([sys.executable, "-c", OUT_OF_MEMORY], capture_output=True, text=True)
    assert result.stdout == "intact\n", result.stderr


def test_a_fit_too_large_for_memory_raises_and_keeps_the_previous_fit(device):
    model = UMAP(n_epochs=12, init="random").fit(X)
    before = model.embedding_
    with pytest.raises(MemoryError, match="out of memory"):
        model.set_params(n_components=2**30).fit(X)
    assert model.embedding_ is before
    assert model.transform(X[:8]).shape == (8, 2)


GB = 10**9
CGROUPS = {
    "version 2": {
        "proc/self/cgroup": "0::/slurm/job_7/step_0\n",
        "cgroup/slurm/job_7/step_0/memory.max": "max\n",
        "cgroup/slurm/job_7/memory.max": f"{4 * GB}\n",
        "cgroup/slurm/job_7/memory.current": f"{3 * GB}\n",
        "cgroup/slurm/job_7/memory.stat": f"anon {2 * GB}\ninactive_file {GB}\n",
    },
    "version 1": {
        "proc/self/cgroup": "5:cpu,cpuacct:/\n4:memory:/slurm/job_7\n0::/\n",
        "cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
        "cgroup/memory/slurm/job_7/memory.limit_in_bytes": f"{4 * GB}\n",
        "cgroup/memory/slurm/job_7/memory.usage_in_bytes": f"{3 * GB}\n",
        "cgroup/memory/slurm/job_7/memory.stat": f"total_inactive_file {GB}\n",
    },
    "container": {
        "proc/self/cgroup": "0::/\n",
        "cgroup/memory.max": f"{3 * GB}\n",
        "cgroup/memory.current": f"{GB}\n",
    },
}


@pytest.mark.parametrize("files", CGROUPS.values(), ids=CGROUPS)
def test_free_memory_is_the_cgroup_limit_minus_its_usage(monkeypatch, tmp_path, files):
    for name, text in (files | {"proc/meminfo": "MemAvailable: 100000000 kB\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path / "cgroup")
    assert host_memory.free_host_bytes() == 2 * GB
    with pytest.raises(MemoryError, match=r"needs 3\.00 GB, and the host has 2\.00 GB free"):
        host_memory.require_host_bytes(3 * GB, "A result")
