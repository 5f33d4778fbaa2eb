import os
import resource
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from tests.support.matrices import LAYOUTS, make_example_csr, make_random_example

HEADER = "%%MatrixMarket matrix"


@pytest.fixture(params=["mmread", "loadtxt"])
def each_parser(request, monkeypatch):
    """By default, only long batches go to `mmread`."""
    threshold = 0 if request.param == "mmread" else sys.maxsize
    monkeypatch.setattr("jaxops._src.io.entry_lines._MIN_MMREAD_BYTES", threshold)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", [".npz", ".mtx", ".mtx.gz", ".mtx.bz2"])
@pytest.mark.parametrize("dtype", ["float64", "complex128", "int64"])
def test_round_trip(tmp_path, layout, suffix, dtype):
    example = make_random_example(np.random.default_rng(0), layout, dtype=dtype)
    jaxops.save(tmp_path / f"a{suffix}", example.matrix)
    loaded = jaxops.load(tmp_path / f"a{suffix}")
    assert (loaded.dtype, loaded.nnz) == (dtype, 14)
    assert_allclose(loaded.to_scipy().toarray(), example.to_exact_scipy().toarray(), rtol=1e-15)
    assert [path.name for path in tmp_path.iterdir()] == [f"a{suffix}"]


@pytest.mark.parametrize(
    ("text", "dense"),
    [
        ("coordinate real symmetric\n2 2 2\n1 1 1\n2 1 5\n", [[1, 5], [5, 0]]),
        ("coordinate pattern general\r\n% note\r\n2 2 1\r\n1 2\r\n", [[0, 1], [0, 0]]),
        ("coordinate complex hermitian\n2 2 1\n2 1 0 1", [[0, -1j], [1j, 0]]),
        ("array real symmetric\n2 2\n1E1\n-Infinity\nnan", [[10, -np.inf], [-np.inf, np.nan]]),
        ("array real general\n2 2\n1\n0\n2\n3\n", [[1, 2], [0, 3]]),
        ("array real skew-symmetric\n3 3\n1\n2\n3\n", [[0, -1, -2], [1, 0, -3], [2, 3, 0]]),
        ("array real general\n0 3\n", np.zeros((0, 3))),
        ("coordinate real symmetric\n3 3 2\n1 2 1\n3 1 2", [[0, 1, 2], [1, 0, 0], [2, 0, 0]]),
        ("coordinate real general\r1 2 2\r1 1 +1.5D+03\r% é\r1.0 2e0 -.5 % b", [[1500, -0.5]]),
        ("coordinate integer general\n1 2 2\n1 1 3.0\n1 2 -1e3\n", [[3, -1000]]),
        (f"coordinate integer general\n1 2 2\n1 1 {2**53 + 1}\n1 2 -1.\n", [[2**53 + 1, -1]]),
        *(
            (f"coordinate real general\n1 1 1\n1 1 2.5{end}", [[2.5]])
            for end in (" ", "\t", "\r", "\x1a", "\n\x1a")
        ),
    ],
)
@pytest.mark.usefixtures("each_parser")
def test_matrix_market_forms(tmp_path, text, dense):
    (tmp_path / "a.mtx").write_bytes(f"{HEADER} {text}".encode())
    assert_array_equal(jaxops.load(tmp_path / "a.mtx").todense(), dense)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.mtx", "", "banner"),
        (
            "a.mtx",
            f"{HEADER} coordinate real general\n2 2 2\n1 1 1\n",
            "truncated, with 1 of its 2",
        ),
        ("a.mtx", f"{HEADER} coordinate real general\n2 2 1\n3 1 1\n", "line 3, .* from 1 to 2"),
        ("a.mtx", f"{HEADER} coordinate real general\n2 9999999999 0\n", "limited to"),
        ("a.mtx", f"{HEADER} coordinate real general\n2 2 99999999999\n", "limited to"),
        ("a.mtx", f"{HEADER} coordinate real general\n2 2 9000000000\n1 1 1\n", "truncated"),
        (
            "a.mtx",
            f"{HEADER} coordinate real general\n% a, b\n\n2 2 1\n1 1 1,5\n",
            "line 5, '1 1 1,5': expected 3 numbers",
        ),
        ("a.mtx", f"{HEADER} coordinate real general\n2 2\n", "rows, columns and entries"),
        ("a.mtx", f"{HEADER} coordinate real general\n2 2 1\n1 1 1\n2 2 1\n", "more entries"),
        (
            "a.mtx",
            f"{HEADER} coordinate real general\n2 2 1\n1 1.5 1\n",
            "line 3, .* column must be an integer",
        ),
        *(
            ("a.mtx", f"{HEADER} coordinate real general\n2 2 1\n1 1{value}", "line 3, ")
            for value in ("", " 0.15-100", " 1 234.5", " 1.234.567", " 2.5e", " 2.5e-", " .")
        ),
        ("a.mtx", f"{HEADER} coordinate pattern general\n2 2 1\n1 1 7.5\n", "expected 2 numbers"),
        ("a.mtx", f"{HEADER} coordinate integer general\n2 2 1\n1 1 1.5\n", "fits int64"),
        ("a.mtx", f"{HEADER} array unsigned-integer general\n1 1\n-1\n", "fits uint64"),
        ("a.mtx", f"{HEADER} array integer general\n1 1\n{2**52}.5\n", "fits int64"),
        ("a.mtx", f"{HEADER} array integer general\n1 1\nnan\n", "fits int64"),
        ("a.mtx", f"{HEADER} array integer general\n1 1\n1e{10**30}\n", "not fit float64"),
        ("a.mtx", f"{HEADER} array real general\n2 1\ninf\n-1e400\n", "line 4, .* not fit float64"),
        ("a.mtx", f"{HEADER} array complex general\n1 1\n-0 1e400\n", "line 3, .* not fit float64"),
        (
            "a.mtx",
            f"{HEADER} coordinate real skew-symmetric\n2 2 2\n1 1 0\n2 2 3\n",
            r"line 4, .* must be zero, got 3.0 at \(2, 2\)",
        ),
        ("a.mtx", f"{HEADER} coordinate complex hermitian\n2 2 1\n1 1 1 2\n", "line 3, .* be real"),
        ("a.mtx", f"{HEADER} array complex hermitian\n1 1\n1 2\n", r"be real, .* at \(1, 1\)"),
        *(
            (
                "a.mtx",
                f"{HEADER} coordinate real general\n{size} 3 0\n",
                "rows, columns and entries",
            )
            for size in ("1.000", "1.55e1", "1e-1", "1e999999999")
        ),
        ("a.mtx", f"{HEADER} array unsigned-integer skew-symmetric\n2 2\n1\n", "be unsigned"),
        ("a.mtx", f"{HEADER} array real symmetric\n3 3\n1\n2\n3\n4\n", "4 of its 6"),
        ("a.mtx", f"{HEADER} coordinate real symmetric\n3 2 1\n2 1 1\n", "must be square"),
        ("a.mtx", f"{HEADER} coordinate real symmetric\n2 2 2\n2 1 1\n1 2 1\n", "lists both"),
        ("a.mtx", f"{HEADER} coordinate integer general\n1 1 1\n1 1 {2**63}\n", "line 3, .* int64"),
        (
            "a.mtx",
            f"{HEADER} coordinate integer skew-symmetric\n2 2 1\n2 1 {-(2**63)}\n",
            "line 3, .* not fit int64",
        ),
        *(
            ("a.mtx", f"{HEADER} coordinate real general\n2 2 1\n{line}\n", "line 3, ")
            for line in (
                "0 1 1",
                f"{2**32 + 1} 1 1",
                "1 1 1e400",
                "1 1 1\0",
                "1 1 1_0",
                "1 1\xa0500",
            )
        ),
        ("a.mtx.gz", "plain text", "gzip"),
        ("a.npz", "plain text", "not a complete .npz"),
    ],
)
@pytest.mark.usefixtures("each_parser")
def test_error_names_the_file_and_the_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"cannot load .*{name}: .*{cause}"):
        jaxops.load(tmp_path / name)


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
@pytest.mark.parametrize("dtype", ["float64", "complex128", "int64"])
@pytest.mark.parametrize("container", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.usefixtures("each_parser")
def test_slots_are_in_the_order_of_scipys_reader(tmp_path, monkeypatch, symmetry, dtype, container):
    monkeypatch.setattr("jaxops._src.io.line_reader._BATCH_BYTES", 40)
    rng = np.random.default_rng(0)
    parts = rng.normal(size=(2, 6, 6)) * 10.0 ** rng.integers(-9, 18, (6, 6))
    half = (parts[0] + 1j * parts[1] if dtype == "complex128" else parts[0]).astype(dtype)
    half[2, 4] = half[4, 2] = 0
    transposed_parts = {"general": 0, "symmetric": half.T, "skew-symmetric": -half.T}
    dense = half + transposed_parts.get(symmetry, half.conj().T)
    scipy.io.mmwrite(tmp_path / "a.mtx", container(dense), symmetry=symmetry)
    loaded = jaxops.load(tmp_path / "a.mtx")
    assert_array_equal(loaded.todense(), dense, strict=True)
    expected = scipy.sparse.coo_array(scipy.io.mmread(tmp_path / "a.mtx", spmatrix=False))
    assert_array_equal((loaded.row, loaded.col), expected.coords)


def test_size_line_with_exponents(tmp_path):
    (tmp_path / "a.mtx").write_text(
        f"{HEADER} coordinate real general\n1e+05 1.2E1 1\n1e+05 3 inf\n"
    )
    loaded = jaxops.load(tmp_path / "a.mtx")
    assert (loaded.shape, loaded.row.item(), loaded.data.item()) == ((100_000, 12), 99_999, np.inf)


@pytest.mark.usefixtures("each_parser")
def test_zeros_keep_their_signs(tmp_path):
    a = jaxops.COO([complex(-0.0, 0.0), complex(-4, -0.0)], [0, 1], [0, 1], (2, 2))
    jaxops.save(tmp_path / "a.mtx", a)
    assert jaxops.load(tmp_path / "a.mtx").data.tobytes() == a.data.tobytes()


@pytest.mark.usefixtures("each_parser")
def test_batches_of_a_file_keep_its_order_and_line_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxops._src.io.line_reader._BATCH_BYTES", 40)
    lines = ["\ufeff" + f"{HEADER} coordinate real general", "50 1 50"]
    lines += [f"{50 - i} 1 {i}" for i in range(50)]
    (tmp_path / "a.mtx").write_text("\n".join(lines))
    assert_array_equal(jaxops.load(tmp_path / "a.mtx").data, range(50))
    for i in range(2, 52):
        (tmp_path / "a.mtx").write_text("\n".join([*lines[:i], "1 1 x", *lines[i + 1 :]]))
        with pytest.raises(ValueError, match=f"line {i + 1}, '1 1 x'"):
            jaxops.load(tmp_path / "a.mtx")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("batch_bytes", range(5, 9))
@pytest.mark.usefixtures("each_parser")
def test_line_numbers_are_independent_of_newlines(tmp_path, monkeypatch, newline, batch_bytes):
    monkeypatch.setattr("jaxops._src.io.line_reader._BATCH_BYTES", batch_bytes)
    lines = [f"{HEADER} coordinate real general", "% Latin-1: é", "", "1 1 5", *["1 1 1"] * 4]
    (tmp_path / "a.mtx").write_bytes(newline.join([*lines, "1 1 é", ""]).encode("latin-1"))
    with pytest.raises(ValueError, match="line 9, '1 1 \ufffd'"):
        jaxops.load(tmp_path / "a.mtx")


def test_load_never_unpickles(tmp_path):
    np.savez(tmp_path / "a.npz", format=np.array(["csr", None], object))
    with pytest.raises(ValueError, match="allow_pickle=False"):
        jaxops.load(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npz", "a.mtx", "a.mtx.gz"])
def test_failed_save_keeps_the_old_file(tmp_path, name):
    a = jaxops.CSR.from_dense(np.random.default_rng(0).random((100, 100)))
    (tmp_path / name).write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            jaxops.save(tmp_path / name, a)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_save_names_a_missing_directory(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing'$"):
        jaxops.save(tmp_path / "missing" / "a.npz", make_example_csr())


@pytest.mark.usefixtures("without_x64")
@pytest.mark.parametrize("name", ["A.NPZ", "A.MTX.GZ"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "uint32", "int4"])
def test_extreme_values_round_trip(tmp_path, name, dtype):
    limits = jnp.finfo(dtype) if "float" in dtype else jnp.iinfo(dtype)
    data = np.array([limits.min, limits.max], dtype)
    jaxops.save(tmp_path / name, jaxops.COO(data, [0, 0], [0, 1], (1, 2)))
    assert jaxops.load(tmp_path / name).data.tolist() == data.tolist()


def test_save_rejects_an_unknown_suffix(tmp_path):
    with pytest.raises(ValueError, match="must end in"):
        jaxops.save(tmp_path / "a.txt", make_example_csr())


@pytest.mark.usefixtures("without_x64")
def test_64_bit_numbers_that_fit_load_without_x64(tmp_path):
    index = np.array([0, 1], np.int64)
    scipy.sparse.save_npz(tmp_path / "a.npz", scipy.sparse.coo_array(([0.1, 2], (index, index))))
    a = jaxops.load(tmp_path / "a.npz")
    assert (a.row.dtype, a.data.tolist()) == ("int32", [np.float32(0.1), 2])


@pytest.mark.skipif("JAXOPS_MTX" not in os.environ, reason="JAXOPS_MTX is not set")
@pytest.mark.usefixtures("each_parser")
def test_public_files_load_as_in_scipy():
    paths = sorted(Path(os.environ["JAXOPS_MTX"]).iterdir())
    assert paths
    for path in paths:
        expected = scipy.sparse.coo_array(scipy.io.mmread(path, spmatrix=False)).toarray()
        assert_array_equal(jaxops.load(path).todense(), expected)
