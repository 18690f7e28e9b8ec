"""Seeded random graphs of fusible ops, with varied widths and orders."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops as jo

WIDTHS = 16, 64, 72, 200, 576, 1096, 2304, 7, 50, 129


class RandomGraph:
    """A random function, to be called on its ``arrays``. Each value is (rows, tokens, width)."""

    def __init__(self, seed, dtype, length=10):
        self.rng, self.dtype = np.random.default_rng(seed), jnp.dtype(dtype)
        self.batch = self.pick([(1, 1), (1, 1), (2, 1), (3, 1), (8, 1), (1, 5), (2, 3)])
        self.arrays, self.nodes, self.widths = [], [], []
        self.take(None, None)
        kinds = [self.linear] * 3 + [self.attention, self.norm, self.add_norm] * 2
        kinds += [self.swiglu, self.rope, self.arithmetic, self.shuffle, self.take, self.unfusible]
        for _ in range(length):
            source = max(len(self.widths) - self.pick([1, 1, 1, 2, 4]), 0)
            self.pick(kinds)(source, self.widths[source])
        count = len(self.widths)
        self.outputs = sorted({count - 1, count - 2, *self.rng.integers(count, size=2)})

    def __call__(self, arrays):
        values, caches = [], []
        for node in self.nodes:
            made = node(values, arrays)
            for each in made if isinstance(made, tuple) else [made]:
                (caches if isinstance(each, jo.KVCache) else values).append(each)
        return [values[i] for i in self.outputs], caches

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def maybe(self):
        return self.pick([False, True])

    def add_input(self, array):
        self.arrays.append(array)
        return len(self.arrays) - 1

    def normal(self, *shape, scale=1.0, dtype=None):
        return self.add_input(
            (scale * self.rng.standard_normal(shape, "f")).astype(dtype or self.dtype)
        )

    def vector(self, width):
        """Adds a bias or norm weight that is absent, in the graph's dtype, or float32."""
        dtype = self.pick([None, self.dtype, "float32"])
        return self.add_input(None) if dtype is None else self.normal(width, dtype=dtype)

    def add(self, node, *widths):
        self.nodes.append(node)
        self.widths += widths
        return len(self.widths) - 1

    def linear(self, x, depth, columns=None):
        columns = columns or self.pick(WIDTHS)
        dtype = "bfloat16" if self.dtype == "float32" and self.maybe() else None
        # Some weights are a slice of a larger array.
        above, before = self.pick([(0, 0), (0, 0), (3, 0), (0, 8)])
        weight = self.normal(above + columns, before + depth, scale=depth**-0.5, dtype=dtype)
        bias = self.vector(columns)
        return self.add(lambda v, a: jo.linear(v[x], a[weight][above:, before:], a[bias]), columns)

    def norm(self, x, width):
        weight = self.vector(width)
        self.add(lambda v, a: jo.rms_norm(v[x], a[weight], eps=1e-3), width)

    def add_norm(self, x, width):
        other, weight = self.linear(x, width, width), self.vector(width)
        residual_dtype = self.pick([self.dtype, "float32"])

        def node(v, a):
            normed, total = jo.add_rms_norm(v[other], v[x].astype(residual_dtype), a[weight])
            return total.astype(self.dtype), normed

        self.add(node, width, width)

    def swiglu(self, x, width):
        inner = self.pick(WIDTHS)
        both = self.linear(x, width, 2 * inner)
        halves = np.s_[:inner], np.s_[inner:]
        parts = self.pick([halves, halves[::-1], (np.s_[::2], np.s_[1::2])])
        self.add(lambda v, _: jo.swiglu(*(v[both][..., part] for part in parts)), inner)

    def rope(self, x, width):
        heads, dims = self.pick([(1, 64), (3, 20), (21, 8), (5, 128)])
        y, interleaved = self.linear(x, width, heads * dims), self.maybe()
        starts = self.add_input(self.rng.integers(9000, size=(self.batch[0], 1), dtype=np.int32))
        frequencies = (
            self.normal(dims // 4, dtype="float32") if self.maybe() else self.add_input(None)
        )

        def node(v, a):
            positions = a[starts] + jnp.arange(self.batch[1], dtype=jnp.int32)
            split = v[y].reshape(*self.batch, heads, dims)
            rotated = jo.rope(split, positions, frequencies=a[frequencies], interleaved=interleaved)
            return rotated.reshape(*self.batch, -1)

        self.add(node, heads * dims)

    def attention(self, x, width):
        rows, tokens = self.batch
        heads, key_heads, dims = self.pick(
            [(4, 2, 64), (9, 3, 64), (8, 1, 128), (2, 2, 40), (12, 1, 16), (2, 1, 10)]
        )
        y = self.linear(x, width, (heads + 2 * key_heads) * dims)
        capacity, page_size = self.pick([(20, None), (300, None), (1100, None), (96, 16)])
        empty = jo.KVCache.create(rows, capacity, key_heads, dims, self.dtype, page_size=page_size)
        keys, values = (self.normal(*empty.keys.shape) for _ in range(2))
        lengths = self.add_input(
            self.rng.integers(capacity - tokens + 1, size=rows, dtype=np.int32)
        )
        table = self.add_input(page_size and np.asarray(empty.page_table)[:, ::-1].copy())
        counts = self.rng.integers(tokens + 1, size=rows, dtype=np.int32)
        new = self.add_input(counts if rows > 1 and self.maybe() else None)
        options = self.pick([{}, {}, {}, {"local_window_size": 37}, {"softcap": 5.0}])
        uses_rope = self.maybe()

        def node(v, a):
            qk, value = jnp.split(v[y].reshape(rows, tokens, -1, dims), [heads + key_heads], 2)
            if uses_rope:
                qk = jo.rope(qk, a[lengths][:, None] + jnp.arange(tokens, dtype=jnp.int32))
            cache = jo.KVCache(a[keys], a[values], a[lengths], a[table])
            out, cache = jo.cached_attention(
                qk[:, :, :heads], qk[:, :, heads:], value, cache, new_lengths=a[new], **options
            )
            return out.reshape(rows, tokens, -1), cache

        self.add(node, heads * dims)

    def arithmetic(self, x, width):
        other = self.pick([i for i, each in enumerate(self.widths) if each == width])
        factors = self.normal(*self.pick([(), (width,), (self.batch[0], 1, 1)]))

        def node(v, a):
            ramp = jax.lax.broadcasted_iota(self.dtype, v[x].shape, 0) * 0.125
            return v[x] * a[factors] + v[other] + ramp

        self.add(node, width)

    def shuffle(self, x, width):
        pairs = width // 2 - 1
        if pairs < 2:
            return self.norm(x, width)

        def node(v, _):
            paired = v[x][..., 1 : 1 + 2 * pairs].reshape(*self.batch, pairs, 2)
            return paired.mT.reshape(*self.batch, -1)

        return self.add(node, 2 * pairs)

    def take(self, x, width):
        count = self.pick(WIDTHS)
        if x is None:
            table = self.normal(50, count)
            tokens = self.add_input(self.rng.integers(50, size=self.batch, dtype=np.int32))
            return self.add(lambda _, a: jo.take(a[table], a[tokens]), count)
        indices = self.add_input(self.rng.integers(-3, width + 2, size=count, dtype=np.int32))
        options = {"axis": 2, "fill_value": 0.5, "wrap_negative": self.maybe()}
        return self.add(lambda v, a: jo.take(v[x], a[indices], **options), count)

    def unfusible(self, x, width):
        self.add(lambda v, _: jnp.sin(v[x]), width)


def quantizing(x, weight):
    """Quantizes after a prologue, from a message, from unaligned rows, and with a whole block.

    Sums of small integers are exact in any order, so the results have the same bits unfused.
    """
    y = jo.linear(x, weight)
    heads = y[:, :256].reshape(len(x), 1, 4, 64)
    doubled = jo.quantize(heads[:, :, :2] + heads[:, :, 2:], jnp.int8)
    grouped = jo.quantize(jo.linear(x, weight[:512]), jnp.float8_e4m3fn, group_size=32)
    ragged = jo.quantize(y[:, 3:2106], jnp.float8_e4m3fn, group_size=701)
    return doubled, grouped, ragged, jo.quantize(y, jnp.int8), grouped.values.T.reshape(-1)


def quantizing_operands(dtype):
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, (n, 48)).astype(jnp.dtype(dtype)) for n in (3, 20_000)]


def assert_as_unfused(found, expected, dtype):
    """Allows for another summation order, whose rounding errors propagate through all ops."""
    tolerance = float(jnp.finfo(dtype).eps) * (100 if dtype == "float32" else 8)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if jnp.issubdtype(y.dtype, jnp.integer):
            np.testing.assert_array_equal(x, y)
        else:
            x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
            scale = np.abs(y[np.isfinite(y)]).max(initial=1)
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * scale)
