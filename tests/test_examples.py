"""The files in examples/, and the examples that are too large to ship."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest

import matmill
from matmill import cli

EXAMPLES = Path(__file__).parent.parent / "examples"
PUBLISHED = Path(__file__).parents[2] / "shared" / "mtx"


@pytest.fixture
def printed_by(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.strip()

    return run


def multiply(capsys, a, b):
    assert cli.run(["multiply", str(EXAMPLES / a), str(EXAMPLES / b)]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("a", ["a.csv", "a-column-major.npy"])
@pytest.mark.parametrize("b", ["b.csv", "b-column-major.npy"])
def test_floats_in_either_order(capsys, a, b):
    assert multiply(capsys, a, b) == "22.0,28.0\n49.0,64.0\n75.0,98.0\n103.0,136.0\n130.0,172.0\n"


def test_a_matrix_times_a_vector(capsys):
    assert multiply(capsys, "rows.csv", "vector.csv") == "6\n12\n18\n"


@pytest.mark.parametrize(
    ("side", "device"), [(1000, "cpu"), pytest.param(10_000, "cuda", marks=pytest.mark.gpu)]
)
def test_twos_times_threes(side, device):
    twos, threes = (np.full((side, side), value, np.int32) for value in (2, 3))
    product = matmill.matmul(twos, threes, device=device)
    assert (product.shape, product.dtype) == ((side, side), np.int32)
    assert (product == 6 * side).all()


def test_ten_matrices_times_a_shared_one():
    batch, shared = np.arange(160).reshape(10, 4, 4), np.arange(-8, 8).reshape(4, 4)
    assert matmill.matmul(batch, shared).tolist() == np.einsum("bik,kj", batch, shared).tolist()


def test_triangles_in_an_edge_list_with_a_loop_and_a_repeat(printed_by, tmp_path):
    edges = tmp_path / "edges.txt"
    edges.write_text("# Four that all meet.\n1 2\n1 3\n1 90\n2 3\n2 90\n3 90\n\n3 3\n2 1\n90 7\n")
    assert printed_by("triangles.py", edges) == "4"


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published graphs are in ../shared/mtx")
@pytest.mark.parametrize(("name", "count"), [("karate", "45"), ("jagmesh7", "2016")])
def test_triangles_in_published_graphs(printed_by, name, count):
    assert printed_by("triangles.py", PUBLISHED / f"{name}.mtx") == count


def test_fibonacci(printed_by):
    assert printed_by("fibonacci.py") == "209783453"


def test_an_int8_layer(printed_by):
    assert printed_by("int8_layer.py") == "1024 of 1024 int32 outputs are exact"


@pytest.mark.parametrize("place", ["", pytest.param("a GPU", marks=pytest.mark.gpu)])
def test_rigid_transforms(printed_by, place):
    if place:
        pytest.importorskip("cupy")
    assert printed_by("rigid_transforms.py").startswith(f"1,000,000 points moved on {place}")


def test_finite_elements(printed_by):
    assert printed_by("finite_elements.py").startswith("200,000 of 200,000 elements")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_unchanged_pytorch_program(printed_by, torch, device, monkeypatch, request):
    request.addfinalizer(matmill.disable)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    expected = f"{math.comb(60, 30):,} closed walks of 60 steps; two steps reach 3 vertices"
    assert printed_by("torch_walks.py") == expected
