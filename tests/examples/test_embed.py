import gzip
import hashlib
import re

import matplotlib.image
import numpy as np
import pytest
from sklearn.manifold import trustworthiness

from examples import datasets, embed, quality


def idx(array):
    return np.array([0x800 + array.ndim, *array.shape], ">i4").tobytes() + array.tobytes()


@pytest.fixture
def fashion(tmp_path):
    """A folder of small files in Fashion-MNIST's format."""
    folder, rng = tmp_path / "fashion", np.random.default_rng(0)
    folder.mkdir()
    for name in datasets.FASHION_MD5:
        rows = 30 if name.startswith("train") else 10
        array = rng.integers(10, size=(rows, 28, 28) if "images" in name else rows, dtype=np.uint8)
        (folder / f"{name}.gz").write_bytes(gzip.compress(idx(array)))
    return folder


def run(tmp_path, *arguments):
    embed.main([*map(str, arguments), "--out", str(tmp_path / "result")])
    assert matplotlib.image.imread(tmp_path / "result.png").std() > 0
    return np.load(tmp_path / "result.npy")


def test_digits(tmp_path, capsys):
    assert run(tmp_path).shape == (1797, 2)
    printed = capsys.readouterr().out
    for part in ("one jitted call", "neighbours", "layout", "trustworthiness 0.98"):
        assert part in printed


def test_a_npy_file_with_labels_and_a_bad_row(tmp_path, capsys):
    points = np.asfortranarray(np.random.default_rng(0).normal(size=(50, 3)), ">f8")
    points[7] = np.nan
    np.save(tmp_path / "points.npy", points)
    np.save(tmp_path / "labels.npy", np.array(["a", "$b^$"] * 25))
    result = run(tmp_path, tmp_path / "points.npy", "--labels", tmp_path / "labels.npy")
    assert np.flatnonzero(np.isnan(result).any(axis=1)).tolist() == [7]
    assert "1 of the rows hold NaN" in capsys.readouterr().out


@pytest.fixture
def plane():
    """Points on a plane in five dimensions."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(100, 2)) @ np.linalg.qr(rng.normal(size=(5, 2)))[0].T


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e9), (1e-60, 0), (1e40, 0)])
def test_points_that_float32_cannot_hold(plane, scale, offset, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(embed, "timed", lambda _, call, *args, **kwargs: call(*args, **kwargs))
    scores = []
    for points in (plane, plane * scale + offset):
        np.save(tmp_path / "points.npy", points)
        embedding = run(tmp_path, tmp_path / "points.npy")
        scores.append(trustworthiness(plane, embedding, n_neighbors=15))
    assert scores[1] == pytest.approx(scores[0], abs=0.02)
    printed = re.findall(r"trustworthiness ([\d.]+)", capsys.readouterr().out)
    assert list(map(float, printed)) == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_the_score_does_not_depend_on_the_scale(plane, metric, scale):
    expected = trustworthiness(plane, plane[:, :2], n_neighbors=15, metric=metric)
    score = quality.measure(plane * scale, plane[:, :2], None, metric).trustworthiness
    assert score == pytest.approx(expected, abs=1e-9)


def test_csv_and_npz_files(tmp_path):
    points, labels = [[1.5, -2], [1e40, 0.1]], ["T cell, naïve", "#2"]
    (tmp_path / "points.CSV").write_bytes(b'\xef\xbb\xbf1.5,"-2"\r\n1e40, 0.1\r\n\r\n')
    (tmp_path / "labels.csv").write_bytes('"T cell, naïve"\n#2\n'.encode())
    np.savez(tmp_path / "points.npz", x=points)
    np.savez_compressed(tmp_path / "labels.npz", labels)
    for name in ("points.CSV", "points.npz"):
        assert datasets.load(str(tmp_path / name)).points.tolist() == points
    for name in ("labels.csv", "labels.npz"):
        assert datasets.load_labels(tmp_path / name, 2).tolist() == labels


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npy", lambda x: np.save(x, np.array(["a", "b"], object)), r"objects.*astype\(str\)"),
        ("a.npz", lambda x: np.savez(x, np.array(["a", "b"], object)), r"objects.*astype\(str\)"),
        ("a.npz", lambda x: np.savez(x, x=[1, 2], y=[3, 4]), r"the arrays \['x', 'y'\]"),
        ("a.npz", lambda x: x.write_text("a\nb"), "not an array as numpy.savez writes it"),
        ("a.csv", lambda x: x.write_text("kind\na\nb"), r"\(3, 1\).*2 rows, with no header"),
        ("a.csv", lambda x: x.write_text("0,a\n1,b"), r"\(2, 2\).*no other column"),
        ("a.csv", lambda x: x.write_bytes(b"\xe9\nb"), "must be UTF-8"),
    ],
)
def test_bad_labels(tmp_path, name, write, message):
    np.save(tmp_path / "points.npy", np.eye(2))
    write(tmp_path / name)
    with pytest.raises(SystemExit, match=message):
        run(tmp_path, tmp_path / "points.npy", "--labels", tmp_path / name)


@pytest.mark.parametrize(("text", "value"), [("x,y\n1,2", "x"), ("1,5;2,5", "5;2"), ("1,\n", "")])
def test_a_csv_file_with_non_numeric_fields(tmp_path, text, value):
    (tmp_path / "points.csv").write_text(text)
    with pytest.raises(SystemExit, match=f"convert string '{value}'.*row.*no header, with commas"):
        run(tmp_path, tmp_path / "points.csv")


@pytest.mark.parametrize(("out", "stem"), [("a.png", "a"), ("a.npy", "a"), ("v1.2", "v1.2")])
def test_the_output_name_may_include_an_extension(out, stem, fashion, tmp_path, monkeypatch):
    monkeypatch.setattr(embed, "embed", lambda points, _: points[:, :2])
    embed.main([str(fashion), "--out", str(tmp_path / "out" / out)])
    assert {x.name for x in (tmp_path / "out").iterdir()} == {f"{stem}.npy", f"{stem}.png"}


def test_a_folder_of_files_compressed_or_not(fashion):
    compressed = datasets.load(str(fashion))
    assert (compressed.points.shape, compressed.labels.shape) == ((40, 784), (40,))
    for path in list(fashion.iterdir()):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    np.testing.assert_array_equal(datasets.load(str(fashion)).points, compressed.points)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "lacks t10k-images-idx3-ubyte.gz"),
        (b"", "cut short"),
        (gzip.compress(b"x" * 999)[:20], "Could not read"),
        (idx(np.zeros((10, 28, 28), np.uint8))[:-1], "cut short"),
        (idx(np.zeros((9, 28, 28), np.uint8)), "each image one of 10 labels"),
    ],
    ids=["missing", "empty", "broken gzip", "truncated", "too few"],
)
def test_a_bad_fashion_file(fashion, content, message):
    path = fashion / "t10k-images-idx3-ubyte.gz"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        embed.main([str(fashion)])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "not an array as numpy.save writes it"),
        (b"1,2\n3,4\n", "not an array as numpy.save writes it"),
        (np.zeros(5), r"shape \(5,\).*two dimensions"),
        (np.zeros((0, 3)), r"shape \(0, 3\)"),
        (np.array([["a"]]), "real numbers"),
        (np.full((4, 2), np.nan), "Every row"),
    ],
    ids=["missing", "empty", "text", "vector", "no rows", "strings", "all NaN"],
)
def test_a_bad_npy_file(tmp_path, content, message):
    path = tmp_path / "points.npy"
    if content is not None:
        path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(SystemExit, match=message):
        run(tmp_path, path)


def test_the_input_is_never_replaced(tmp_path):
    np.save(tmp_path / "result.npy", np.eye(3))
    with pytest.raises(SystemExit, match="would replace"):
        run(tmp_path, tmp_path / "result.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "result.npy"), np.eye(3))


def test_a_download_is_verified_and_cached(tmp_path, fashion, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(datasets, "DEBIAN_FOLDER", tmp_path / "absent")
    monkeypatch.setattr(datasets, "FASHION_URL", fashion.as_uri())
    with pytest.raises(datasets.DataError, match="checksum is wrong"):
        datasets.load("fashion-mnist")
    assert not (tmp_path / "cache").exists()
    sums = {
        p.stem: hashlib.md5(gzip.decompress(p.read_bytes())).hexdigest() for p in fashion.iterdir()
    }
    monkeypatch.setattr(datasets, "FASHION_MD5", sums)
    assert len(datasets.load("fashion-mnist").points) == 40
    fashion.rename(tmp_path / "gone")
    assert len(datasets.load("fashion-mnist").points) == 40
