"""Checks jaxops on each workload, then times it against plain JAX and other installed libraries."""

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

# PyTorch needs some of the GPU's memory too. JAX reads this when it first uses a device.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax.numpy as jnp

import jaxops as jo
from benchmarks import (
    attention,
    data,
    decoding,
    embedding,
    fusion,
    harness,
    kmeans,
    llama,
    masks,
    metrics,
    neighbors,
    optimizing,
    packed,
    pairwise,
    radius,
    rows,
    sampling,
    search_kinds,
    selection,
    slices,
)
from benchmarks.data import normal
from benchmarks.harness import Workload
from examples.datasets import DataError

MILLION = 1_000_000
Table = dict[str, Callable[[], Workload]]


def embed_dataset(source: str, count: int | None, umap_learn: tuple[float, ...]) -> Workload:
    _, points, labels = data.load(source)
    assert labels is not None
    return embedding.workload(jnp.asarray(points[:count]), labels[:count], umap_learn)


def transform_fashion(source: str) -> Workload:
    """Transforms Fashion-MNIST's 10,000 test images into the embedding of the other 60,000."""
    _, points, labels = data.load(source)
    return embedding.transform_workload(jnp.asarray(points), labels, 60_000, (0.12, 0.77))


def gpu_workloads(fashion: str) -> Table:
    def pixels() -> jnp.ndarray:
        return jnp.asarray(data.load(fashion).points)

    search, select = neighbors.workload, selection.workload
    return {
        "top_k 20,000x20,000 k=15": lambda: select(normal(20_000, 20_000), 15),
        "top_k 20,000x20,000 k=100": lambda: select(normal(20_000, 20_000), 100),
        "top_k 19,997x20,011 k=33": lambda: select(normal(19_997, 20_011), 33),
        "top_k 20,000x20,000 k=100 sorted": lambda: select(normal(20_000, 20_000).sort(), 100),
        "top_k 64x1,000,003 k=50": lambda: select(normal(64, MILLION + 3), 50),
        "top_k 1,000x20,000 k=2,000": lambda: select(normal(1000, 20_000), 2000),
        "top_k 1,000x20,000 k=5,000": lambda: select(normal(1000, 20_000), 5000),
        "top_k 1Mx64 k=8": lambda: select(normal(MILLION, 64), 8),
        "top_k 320,000x200 k=15": lambda: select(normal(320_000, 200), 15),
        "top_k 1x100M k=15": lambda: select(normal(1, 100 * MILLION), 15),
        "top_k 20,000x20,000 k=15 as knn": lambda: select(normal(20_000, 20_000), 15, True),
        "top_k 20,000x20,000 k=100 as knn": lambda: select(normal(20_000, 20_000), 100, True),
        "knn Fashion-MNIST": lambda: search(pixels()),
        "knn Fashion-MNIST, one outlier": lambda: search(pixels().at[-1].mul(1e6)),
        "knn 69,997x787 normal": lambda: search(normal(69_997, 787)),
        "knn 1Mx128 normal": lambda: search(normal(MILLION, 128)),
        "knn 1Mx50 normal": lambda: search(normal(MILLION, 50)),
        "knn 1Mx50 clusters": lambda: search(data.clusters(MILLION, 50)[0]),
        "knn 1Mx50 clusters, sorted": lambda: search(data.sorted_clusters(MILLION, 50)),
        "knn 1Mx3 normal": lambda: search(normal(MILLION, 3)),
        "knn 1Mx3 clusters": lambda: search(data.clusters(MILLION, 3)[0]),
        "knn 1Mx3 Cauchy": lambda: search(jnp.tan(normal(MILLION, 3) * 100)),
        "knn 1Mx3 plane": lambda: search(data.plane(MILLION)),
        "knn 10Mx3 normal": lambda: search(normal(10 * MILLION, 3)),
        "knn 1 query in 1Mx128": lambda: search(normal(MILLION, 128), normal(1, 128)),
        "knn 8 queries in 1Mx128": lambda: search(normal(MILLION, 128), normal(8, 128)),
        "knn 100 queries in 1Mx128": lambda: search(normal(MILLION, 128), normal(100, 128)),
        "umap Fashion-MNIST": lambda: embed_dataset(fashion, None, (0.975, 0.13, 0.78, 0.58)),
        "umap 1Mx50 warped": lambda: embedding.workload(
            *data.warped_components(fashion, MILLION), None
        ),
        "umap 1Mx50 clusters": lambda: embedding.workload(*data.clusters(MILLION, 50), None),
        "umap_transform Fashion-MNIST": lambda: transform_fashion(fashion),
    }


def cpu_workloads(fashion: str) -> Table:
    def pixels() -> jnp.ndarray:
        return jnp.asarray(data.load(fashion).points[:10_000])

    return {
        "top_k 2,000x20,000 k=15": lambda: selection.workload(normal(2000, 20_000), 15),
        "knn Fashion-MNIST 10,000": lambda: neighbors.workload(pixels()),
        "knn 100,000x50 normal": lambda: neighbors.workload(normal(100_000, 50)),
        "knn 1Mx3 normal": lambda: neighbors.workload(normal(MILLION, 3)),
        "umap digits": lambda: embed_dataset("digits", None, (0.987, 0.53, 0.988, 0.36)),
        "umap Fashion-MNIST 10,000": lambda: embed_dataset(
            fashion, 10_000, (0.977, 0.28, 0.75, 0.6)
        ),
        "umap_transform Fashion-MNIST": lambda: transform_fashion(fashion),
    }


def mask_workloads(power: int) -> Table:
    length, name = 2**power, f"2^{power}"
    table: Table = {}
    for op, workload in [
        ("masked_select", masks.select),
        ("flatnonzero", masks.flatnonzero),
        ("masked_scatter", masks.scatter),
        ("masked_prefix_sum", masks.prefix_sum),
    ]:
        for size, shown, density in [
            (length, name, 0.5),
            (length, name, 0.01),
            (length - 1001, f"{name}-1,001", 0.3),
        ]:
            table[f"{op} {shown}, {density:.0%} set"] = partial(workload, size, density)
    for width in (8, 127, 5000):
        table[f"masked_select under vmap, rows of {width:,}"] = partial(
            masks.select_in_rows, length // width, width
        )
    for width in (3, 128, 787):
        table[f"masked_select of slices of {width}"] = partial(
            masks.select_slices, length // width, width
        )
    matrix = (length // 1024, 1024)
    return table | {
        f"masked_count {name}": partial(masks.count, (length,)),
        "masked_count of 1,024 columns": partial(masks.count, matrix, 0),
        "masked_count of rows of 1,024": partial(masks.count, matrix, 1),
        f"masked_fill {name}": partial(masks.fill, matrix, matrix),
        "masked_fill by a broadcast row": partial(masks.fill, matrix, matrix[1:]),
    }


def slice_workloads(power: int) -> Table:
    length = 2**power
    table: Table = {}
    for width in (1, 128, 787, 4096):
        table[f"take of rows of {width:,}"] = partial(slices.take, length // width, width)
    return table | {
        "slice_assign of half the rows": partial(slices.assign, (length // 1024, 1024), 0),
        "slice_assign of half the columns": partial(slices.assign, (length // 1001, 1001), 1),
        "slice_assign of a token, one start": partial(slices.append, length, per_row=False),
        "slice_assign of a token, a start a row": partial(slices.append, length, per_row=True),
        **{f"{op} in a program": partial(fusion.workload, op, length) for op in fusion.PROGRAMS},
    }


def gpu_attention_cases() -> dict[str, attention.Case]:
    """Unless its name says otherwise, a case is causal at B=4, T=4,096 and H=128, in bfloat16."""
    case = attention.Case
    return {
        "causal H=128": case(),
        "causal H=64": case(dims=64),
        "softcap": case(softcap=50.0),
        "H=20": case(dims=20),
        "T=4,001 and a mask": case(tokens=4001, mask=True),
        "float32": case(dtype=jnp.float32),
        "T=4,001": case(tokens=4001),
        "not causal": case(causal=False),
        "H=96": case(dims=96),
        "H=256": case(dims=256),
        "T=2,048 and a bias": case(tokens=2048, bias=True),
        "window of 1,024": case(window=1023),
        "8 packed segments": case(segments=8),
        "B=32 T=512": case(rows=32, tokens=512),
        "B=1 T=16,384": case(rows=1, tokens=16_384),
        "dropout 0.1": case(dropout=0.1),
        "sinks": case(sinks=True),
    }


def gpu_cache_cases() -> dict[str, decoding.Case]:
    case = decoding.Case
    prefill = case(rows=4, length=4096, tokens=4096, steps=1)
    batch = case(rows=64, length=4096)
    int8: Any = {"stored": jnp.int8, "scaled": True}
    wide: Any = {"dims": 512, "value_dims": 512}
    latent: Any = {"key_heads": 1, "dims": 576, "value_dims": 512}
    return {
        "attention prefill, contiguous": prefill,
        "attention prefill, pages of 16": prefill._replace(page_size=16),
        "attention prefill, int8 cache": prefill._replace(**int8),
        "attention prefill, rolling cache of 1,024": prefill._replace(rolling=1024),
        "attention prefill, B=1 wide heads of 512": prefill._replace(rows=1, **wide),
        "attention prefill, B=1 wide heads of 576/512": prefill._replace(rows=1, **latent),
        "decode B=1 32,768": case(rows=1, length=32_768),
        "decode eight layers, B=1 32,768": case(rows=1, length=32_768, layers=8, steps=8),
        "decode 8-bit cache, int8": batch._replace(**int8),
        "decode 8-bit cache, scaled float8": batch._replace(stored=jnp.float8_e4m3fn, scaled=True),
        "decode 8-bit cache, plain float8": batch._replace(stored=jnp.float8_e4m3fn),
        "decode wide heads of 512": batch._replace(rows=16, steps=16, **wide),
        "decode wide heads of 576/512, N=32": batch._replace(steps=16, **latent),
        "decode wide heads of 576/512, N=128": batch._replace(steps=16, heads=128, **latent),
        "decode rolling cache of 4,096": case(rolling=4096),
        **{
            f"decode B=32 8,192 {filling}, {layout}": case(ragged=ragged, page_size=size)
            for filling, ragged in [("full", False), ("ragged", True)]
            for layout, size in [("contiguous", None), ("pages of 16", 16), ("pages of 256", 256)]
        },
        "decode 4 tokens a row": case(tokens=4),
        "decode 1,000 in a cache of 131,072": case(rows=1, length=1000, capacity=131_072),
        "decode float32 queries": case(query_dtype=jnp.float32),
    }


def attention_workloads() -> Table:
    if harness.on_gpu():
        cases, cache_cases = gpu_attention_cases(), gpu_cache_cases()
        steps = {"contiguous": packed.Case(), "pages of 16": packed.Case(page_size=16)}
    else:
        causal = attention.Case(rows=1, tokens=2048, dtype=jnp.float32)
        decode = decoding.Case(rows=1, steps=8, dtype=jnp.float32)
        cases = {"causal T=2,048": causal, "dropout 0.1": causal._replace(dropout=0.1)}
        cache_cases = {
            "decode B=1 8,192": decode,
            "decode 8-bit cache, int8": decode._replace(stored=jnp.int8, scaled=True),
        }
        steps = {"contiguous": packed.Case(512, 7, 2048, dtype=jnp.float32)}
    table: Table = {
        f"attention {name}, {passes}": partial(attention.workload, case._replace(backward=backward))
        for name, case in cases.items()
        for passes, backward in [("forward", False), ("with gradients", True)]
    }
    table |= {name: partial(decoding.workload, case) for name, case in cache_cases.items()}
    return table | {
        f"packed step, {name}": partial(packed.workload, x) for name, x in steps.items()
    }


def row_workloads(count: int) -> Table:
    """The row-wise transformer ops, in bfloat16 unless a workload's name says otherwise."""
    half, size = jnp.bfloat16, count * 4096
    table: Table = {}
    for width, dtype in [
        *((n, half) for n in (4096, 4095, 5120, 128, 65_536)),
        (4096, jnp.float32),
    ]:
        name = f"{size // width:,}x{width:,}" + ("" if dtype == half else " float32")
        for passes, backward in [("forward", False), ("backward", True)]:
            table[f"rms_norm {name}, {passes}"] = partial(
                rows.rms_norm, size // width, width, dtype, backward
            )
    for width in (4096, 4095):
        name = f"{count:,}x{width:,}"
        table[f"native add_rms_norm {name}"] = partial(rows.add_rms_norm, count, width, half)
        table[f"native swiglu {name}"] = partial(rows.swiglu, count, width, half)
    table[f"native swiglu {count:,}x4,096, backward"] = partial(
        rows.swiglu, count, 4096, half, True
    )
    for heads, dims in [(32, 128), (64, 64), (41, 100)]:
        table[f"native rope {count:,}x{heads}x{dims}"] = partial(
            rows.rope, count, heads, dims, half
        )
    for width, narrow, group in [
        (4096, "int8", 4096),
        (4095, "int8", 4095),
        (4096, "int8", 32),
        (4096, "float8_e4m3fn", 128),
        (4096, "int4", 128),
    ]:
        table[f"quantize {count:,}x{width:,} to {narrow}, groups of {group:,}"] = partial(
            rows.quantize, count, width, narrow, group
        )
    return table


def linear_workloads(side: int) -> Table:
    half = jnp.bfloat16
    shapes = [(n, side, side) for n in (1, 8, 16, 32)] + [(n, side - 1, side - 1) for n in (1, 16)]
    shapes += [(1, side + 8, side + 8), (1, side // 4, side // 4), (4, 4 * side, side // 16)]
    return {
        **{f"linear, {n} x {o:,}x{i:,}": partial(rows.linear, n, o, i, half) for n, o, i in shapes},
        f"native linear, 1 x {side:,}x{side:,} float32": partial(
            rows.linear, 1, side, side, jnp.float32, implementation="native"
        ),
        f"native linear, {side // 2:,} x {side // 2:,}x{side // 2:,}": partial(
            rows.linear, side // 2, side // 2, side // 2, half, implementation="native"
        ),
    }


def llama_workloads() -> Table:
    small = llama.Case(llama.SMOL_135M)
    table: Table = {"llama SmolLM2-135M B=1": partial(llama.workload, small)}
    if not harness.on_gpu():
        return table
    fused_small, fused = (x._replace(fuse=True) for x in (llama.SMOL_135M, llama.LLAMA_1B))
    return table | {
        "llama 1B B=1": partial(llama.workload, llama.Case()),
        "llama 1B B=8": partial(llama.workload, llama.Case(rows=8)),
        "fused SmolLM2-135M B=1": partial(llama.workload, llama.Case(fused_small)),
        "fused 1B B=1": partial(llama.workload, llama.Case(fused)),
        "fused 1B B=8": partial(llama.workload, llama.Case(fused, rows=8)),
        "a layer on 8,192 tokens, forward": partial(rows.in_layer, 8, 1024, False),
        "a layer on 8,192 tokens, with gradients": partial(rows.in_layer, 8, 1024, True),
    }


def optimized_workloads() -> Table:
    on_gpu = harness.on_gpu()
    rows, tokens = (20_000, 4096) if on_gpu else (4000, 1024)
    case, dtype = (
        (llama.Case(), jnp.bfloat16) if on_gpu else (llama.Case(llama.SMOL_135M), jnp.float32)
    )
    table: Table = {
        f"kNN {rows:,}x128, expanded": partial(optimizing.nearest, rows, 128, True),
        f"kNN {rows:,}x128, by differences": partial(optimizing.nearest, rows, 128, False),
        "compress 2^24": partial(optimizing.compress, 2**24),
        f"causal attention T={tokens:,}": partial(
            optimizing.attention, 4 if on_gpu else 1, tokens, dtype
        ),
        "nothing to find": partial(optimizing.nothing_to_find, 4096 if on_gpu else 1024),
        "nothing to find, tiny": partial(optimizing.nothing_to_find, 8),
        "Llama step, from the host": partial(optimizing.decoding, case, False),
        "Llama step, in a scan": partial(optimizing.decoding, case, True),
    }
    return {f"optimized {name}": workload for name, workload in table.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "only", nargs="*", help="run only workloads whose names contain one of these"
    )
    parser.add_argument("--skip", nargs="+", default=[], type=str.lower, help="baselines to skip")
    parser.add_argument("--fashion", default="fashion-mnist", help="Fashion-MNIST's folder")
    options = parser.parse_args()
    table = (gpu_workloads if harness.on_gpu() else cpu_workloads)(options.fashion)
    power = 27 if harness.on_gpu() else 24
    table |= mask_workloads(power) | slice_workloads(power) | attention_workloads()
    table |= row_workloads(2**power // 4096) | linear_workloads(8192 if harness.on_gpu() else 4096)
    table |= llama_workloads() | optimized_workloads() | metrics.workloads() | sampling.workloads()
    table |= pairwise.workloads() | radius.workloads() | search_kinds.workloads()
    table |= kmeans.workloads(options.fashion)
    chosen = [name for name in table if any(word in name for word in options.only or [""])]
    if not chosen:
        parser.error("no workload has such a name. There are:\n  " + "\n  ".join(table))
    print(jo.info())
    print(
        f"XLA moves {harness.bytes_per_second() / 1e9:,.0f} GB/s and multiplies at "
        f"{harness.flops_per_second() / 1e12:.3g} TFLOP/s. Ratios are to the time of jaxops."
    )
    try:
        wrong = [name for name in chosen if not harness.report(name, table[name](), options.skip)]
    except DataError as error:
        sys.exit(f"error: {error}")
    if wrong:
        sys.exit(f"jaxops was wrong on: {'; '.join(wrong)}")


main()
