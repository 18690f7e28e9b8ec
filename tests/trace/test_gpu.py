"""The parts of tracing that need a GPU: CUDA graphs, JIT kernels, and the tiles' records."""

import itertools
import time

import jax
import numpy as np
import pytest
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxops as jo
from jaxops._core import trace_labels
from jaxops._jit import call, compiler, gpus
from tests.support.compare import assert_same_bits
from tests.support.cuda_graphs import ITERATIONS, WITH_GRAPHS, WITHOUT_GRAPHS, replayed
from tests.support.traces import X, names, parse, repeated

pytestmark = pytest.mark.parametrize("device", ["gpu"], indirect=True)
graphs = pytest.mark.parametrize(
    "options",
    [WITH_GRAPHS, WITHOUT_GRAPHS],
    ids=["in_a_graph", "no_graphs"],
)

STEPS = trace_labels.Step("first", 3, 1000), trace_labels.Step("second", 700, 5000)
TILES, OFFSET = 703, 256
SOURCE = """
__device__ unsigned long long Now() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

__device__ unsigned long long After(unsigned long long then) {
  for (;;) if (const auto now = Now(); now > then) return now;
}

__global__ void tiles(const float* x, float* y, unsigned long long* scratch) {
  unsigned sm;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  const auto waits = Now(), works = After(waits);
  y[blockIdx.x] = x[blockIdx.x] + 1;
  unsigned long long* record = scratch + OFFSET / 8 + 4 * blockIdx.x;
  record[0] = sm, record[1] = waits, record[2] = works, record[3] = After(works);
}
"""


def lower_tiles(ctx, x):
    gpu = gpus.gpu_for(ctx)
    return call.custom_call(
        ctx,
        [x],
        compiled=compiler.compile_kernel(SOURCE, "tiles", gpu=gpu, options=[f"-DOFFSET={OFFSET}"]),
        grid=TILES,
        block=1,
        shared_bytes=0,
        parameters=bytes(24),
        pointers=[(0, 0), (8, 1), (16, 2)],
        aliases={},
        scratch_bytes=OFFSET + TILES * trace_labels.RECORD_BYTES,
        attributes=trace_labels.attributes("two steps", 6000, STEPS, OFFSET),
    )


tiles = Primitive("tiles")
tiles.def_abstract_eval(lambda x: x)
mlir.register_lowering(tiles, lower_tiles)


@graphs
def test_each_replay_is_recorded_in_the_trace_that_is_on(tmp_path, device, options):
    function = jax.jit(repeated, static_argnums=1, compiler_options=options)
    x = jax.device_put(X, device)
    expected = function(x, 5)
    for replays in (4, 2):
        with jo.trace(tmp_path / "run.pftrace") as recorded:
            compiled = function.lower(x, 5).compile()
            for _ in range(replays):
                assert_same_bits(function(x, 5), expected)
        assert names(recorded) == ["rms_norm"] * 5 * replays
        assert all(a.start <= a.end <= b.start for a, b in itertools.pairwise(recorded.calls))
        # The log is freed, and the graph's kernels must not touch it.
        for _ in range(3):
            assert_same_bits(compiled(x), expected)


def test_a_replayed_graph_logs_every_call_and_tile(tmp_path, device):
    def function(x):
        y = tiles.bind(x)
        return y, jo.rms_norm(y[None], implementation="native")

    inputs = [(np.arange(first, first + TILES, dtype=np.float32),) for first in (0, 5)]
    with jo.trace(tmp_path / "run.pftrace") as recorded:
        results = replayed(function, inputs)
    assert_same_bits([y for y, _ in results], [x + 1 for (x,) in inputs])
    assert names(recorded) == ["two steps", "rms_norm"] * ITERATIONS
    assert all(a.start <= a.end <= b.start for a, b in itertools.pairwise(recorded.calls))
    assert all([len(step.tiles) for step in x.steps] == [3, 700] for x in recorded.calls[::2])


@graphs
def test_every_tile_shows_on_its_sm(tmp_path, device, options):
    function = jax.jit(lambda x: tiles.bind(tiles.bind(x)), compiler_options=options)
    x = np.arange(TILES, dtype=np.float32)
    with jo.trace(tmp_path / "run.pftrace") as recorded:
        for _ in range(3):
            assert_same_bits(function(x), x + 2)
    (op,) = recorded.ops
    assert (op.name, op.calls, op.bytes) == ("two steps", 6, 36000)
    assert {step.name: step.bytes for step in op.steps} == {"first": 6000, "second": 30000}
    assert 0 < op.waiting < 1
    tracks = parse(recorded.path.read_bytes())
    by_sm = {int(path[-1][3:]): x for path, x in tracks.items() if path[-1].startswith("SM ")}
    assert 1 < len(by_sm) <= gpus.default_gpu().multiprocessors
    found = [(x.name, x.details["tile"]) for slices in by_sm.values() for x in slices]
    wanted = [(name, i) for s in STEPS for i in range(s.tiles) for name in (s.name, "wait")]
    assert sorted(found) == sorted(6 * wanted)


def test_tiles_that_do_not_fit_drop_their_call(tmp_path, device):
    function = jax.jit(lambda x: tiles.bind(tiles.bind(x)))
    with (
        pytest.warns(RuntimeWarning, match="the last 1 calls"),
        jo.trace(tmp_path / "run.pftrace", log_bytes=32 * (TILES + 100)) as recorded,
    ):
        function(np.zeros(TILES, np.float32))
    assert [[len(step.tiles) for step in x.steps] for x in recorded.calls] == [[3, 700]]


def test_the_cpu_and_the_gpu_share_a_time_axis(tmp_path, device):
    devices = [device, jax.devices("cpu")[0]] * 2
    with jo.trace(tmp_path / "run.pftrace") as recorded:
        for target in devices:
            jax.block_until_ready(jo.top_k(jax.device_put(X, target), 3))
            time.sleep(0.2)  # Far more than the two clocks can differ by.
    assert [x.device for x in recorded.calls] == [str(device), "cpu"] * 2
