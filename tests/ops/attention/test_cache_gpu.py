"""The GPU kernels of cached attention, on the sizes and options that choose among them."""

import itertools
import re

import numpy as np
import pytest

from tests.support.attention_checks import GPU, Shape
from tests.support.cache_checks import BYTES, SCALED, check_call, make_call

INT32 = np.iinfo(np.int32)
KINDS, TOKENS, PAGE_SIZES = (None, *BYTES), (1, 3, 8, 40, 300), (None, None, 4, 16, 24)
HALVES = [variant for variant in GPU if variant.dtype != "float32"]


def cases(crossed, **spread):
    """Takes every combination of `crossed`, and deals out the values of `spread` evenly."""
    rows, rng = list(itertools.product(*crossed.values())), np.random.default_rng(0)
    for values in spread.values():
        order = np.concatenate([rng.permutation(len(values)) for _ in rows])
        rows = [(*row, values[i]) for row, i in zip(rows, order, strict=False)]
    ids = [
        "-".join("_".join(re.findall(r"[\w.-]+", str(x))) or "plain" for x in row) for row in rows
    ]
    return pytest.mark.parametrize((*crossed, *spread), rows, indirect=["variant"], ids=ids)


def check(variant, shape, *arguments, **options):
    return check_call("native", make_call(shape, variant.dtype, *arguments, **options))


@cases(
    {"dims": (20, 64, 128, 256, 512), "tokens": TOKENS, "kind": (None, "int8", "float8_e4m3fn")},
    variant=GPU,
    page_size=PAGE_SIZES,
    heads=((8, 2), (2, 2), (7, 1)),
)
def test_head_sizes(variant, dims, tokens, kind, page_size, heads):
    shape = Shape(3, tokens, 2400, *heads, dims)
    check(variant, shape, kind, [2400 - tokens, 0, 333], "ragged" * (tokens == 8), page_size)


@cases(
    {"kind": ("scaled_float8", "float8_e5m2"), "tokens": (1, 40), "variant": GPU},
    dims=((20, 20), (64, 64), (128, 128), (192, 128), (256, 256), (512, 512), (72, 320)),
    page_size=PAGE_SIZES,
)
def test_the_other_8_bit_caches(variant, kind, tokens, dims, page_size):
    shape = Shape(3, tokens, 2400, 8, 2, *dims)
    check(variant, shape, kind, [2400 - tokens, 17, 1000], "", page_size, return_residual=False)


@cases(
    {
        "size": [*itertools.product((1, 3, 8), (16, 40, 128)), (40, 128), (300, 16)],
        "is_8_bit": (False, True),
    },
    variant=GPU,
    kind=BYTES,
    page_size=PAGE_SIZES,
)
def test_keys_of_576_and_values_of_512_on_one_head(variant, size, is_8_bit, kind, page_size):
    tokens, heads = size
    capacity = 2400 if tokens <= 8 else 720
    shape, lengths = Shape(2, tokens, capacity, heads, 1, 576, 512), [capacity - tokens, 77]
    check(variant, shape, kind if is_8_bit else None, lengths, "", page_size)


@cases(
    {
        "features": (
            "mask",
            "sinks ragged",
            "window softcap",
            "rolling",
            "rolling window mask sinks ragged",
            "read",
            "read sinks softcap ragged",
        ),
        "tokens": TOKENS,
    },
    variant=GPU,
    kind=(None, None, *KINDS),
    dims=(20, 64, 64, 128, 128, 256, 512),
    page_size=PAGE_SIZES,
)
def test_options(variant, features, tokens, kind, dims, page_size):
    lengths = [7013, 0, 1199, 2400] if "rolling" in features else [1200 - tokens, 0, 850, 61]
    check(variant, Shape(4, tokens, 1200, 8, 2, dims), kind, lengths, features, page_size)


@cases(
    {"features": ("", "sinks", "window", "mask", "rolling", "read")}, variant=HALVES, dims=(64, 128)
)
def test_one_token_in_a_small_cache(variant, features, dims):
    """Without these options, such a call has a kernel of its own."""
    lengths = [3000 if features == "rolling" else 1055, 300]
    check(variant, Shape(2, 1, 1056, 32, 8, dims), None, lengths, features)


@cases({"tokens": (40, 300), "kind": (None, "int8")}, variant=HALVES, page_size=(None, 16))
def test_more_new_tokens_than_a_rolling_cache_holds(variant, tokens, kind, page_size):
    check(variant, Shape(3, tokens, 32, 8, 2, 128), kind, [0, 45, 31], "rolling", page_size)


@cases(
    {
        "features": ("", "mask sinks", "window softcap", "rolling mask", "read"),
        "counts": ((0, 1, 300, 1, 0, 3, 40, 8, 1), (1, 0, 1, 1, 2, -5, 1), (129, INT32.max, 1)),
        "is_8_bit": (False, True),
    },
    variant=GPU,
    kind=BYTES,
    dims=((20, 20), (64, 64), (128, 128), (128, 128), (256, 256), (576, 512)),
    page_size=PAGE_SIZES,
)
def test_packed_tokens(variant, features, counts, is_8_bit, kind, dims, page_size):
    """Some slots have no row, or else the rows ask for more tokens than there are."""
    lengths = [5, 1199, 700, 0, 0, 1000, 64, 333, 900][: len(counts)]
    lengths[1] = 5000 if "rolling" in features else 1199 if counts[1] <= 1 else 100
    shape = Shape(len(counts), min(sum(max(n, 0) for n in counts) + 2, 360), 1200, 8, 2, *dims)
    kind, features = kind if is_8_bit else None, f"packed {features}"
    check(variant, shape, kind, lengths, features, page_size, new_lengths=counts)


@cases(
    {"features": ("ragged", "packed", "rolling", "read"), "rows": (33, 70)},
    variant=HALVES,
    kind=KINDS,
    tokens=(1, 3),
    page_size=PAGE_SIZES,
)
def test_many_rows(variant, features, rows, kind, tokens, page_size):
    rng, options = np.random.default_rng(0), {}
    lengths = rng.integers(2000 if features == "rolling" else 380, size=rows).tolist()
    if features == "packed":
        options["new_lengths"] = np.append(rng.choice([0, 1, 1, 1, 2], rows - 1), 100)
        tokens = int(options["new_lengths"].sum())
    check(
        variant, Shape(rows, tokens, 480, 8, 2, 128), kind, lengths, features, page_size, **options
    )


@cases(
    {"size": (1e-6, 1e4), "tokens": (1, 40), "variant": GPU[::2]},
    kind=tuple(SCALED),
    dims=(64, 128, 512),
)
def test_tiny_and_huge_tokens_with_scales(variant, size, tokens, kind, dims):
    shape = Shape(2, tokens, 1200, 8, 2, dims)
    arguments = make_call(shape, variant.dtype, kind, [1100, 30], scale=dims**-0.5 / size)
    for name, pool in zip(("key", "value"), arguments["cache"], strict=False):
        arguments[name] = (np.float32(arguments[name]) * size).astype(arguments[name].dtype)
        pool.scales[...] *= size
    (out, _), _ = check_call("native", arguments)
    assert np.float32(out).any((2, 3)).all()


@cases(
    {"is_seen": (True, False), "tokens": (1, 40), "variant": GPU[::2]},
    kind=tuple(SCALED),
    dims=(64, 128),
)
def test_outliers_with_scales(variant, is_seen, tokens, kind, dims):
    """A huge token that no query sees must not cost the others their precision."""
    shape = Shape(2, tokens, 1200, 8, 2, dims)
    arguments = make_call(shape, variant.dtype, kind, [1100, 1107], local_window_size=700)
    keys, values = arguments["cache"][:2]
    if is_seen:
        keys.scales[:, 500::97] *= 6
        values.scales[:, 450::61] *= 1e3
    else:
        keys.scales[:, 390:400] *= 1e4
        values.scales[:, 390:400] *= 1e8
    check_call("native", arguments)


@cases(
    {"features": ("rolling", "read", "packed"), "tokens": (1, 40), "page_size": (None, 16)},
    variant=GPU,
    kind=(None, "int8"),
)
def test_lost_tokens(variant, features, tokens, page_size, kind):
    lengths = [95, 96, 97, -1, -30, INT32.max, INT32.max - 1, INT32.min, 2**30 + 5, 50, 7]
    options = {"new_lengths": [1] * 10 + [tokens]} if features == "packed" else {}
    if features == "rolling":
        options["local_window_size"] = np.array(97, np.int32)
    shape = Shape(len(lengths), tokens + 10 * (features == "packed"), 96, 8, 2, 64)
    arguments = make_call(shape, variant.dtype, kind, lengths, features, page_size, **options)
    if page_size:
        arguments["cache"].page_table[-2:, 3] = -1
    (out, _), _ = check_call("native", arguments)
    assert 0 < np.isnan(out).mean() < 1
