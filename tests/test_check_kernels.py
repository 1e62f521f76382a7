"""`check` on bare kernels, and on host functions that launch them."""

import json
import os
import re
import shutil

import pytest
from checking import EXAMPLES, KERNELS, assert_errors, changed, check_text, needs_host_code

import matmill
from matmill import cli

pytestmark = pytest.mark.emulator

WHOLE, READ = "__syncthreads();  // The tiles", "__syncthreads();  // All have"
SQUARE = "int M, int N, int K) {", "int N) { const int M = N, K = N;"
HALVES = "#define", "#include <cuda_fp16.h>\n#define", "float", "half", ": 0;", ": half(0);"
STORE = "C[row * ldc + col] = alpha"
SUM, A_IS_ZERO = "sum += A[row * lda + k] * B[k * ldb + col];", "if (A[row * lda + k] == 0)"
TILE_IS_ZERO = "if (!__syncthreads_or(a[y][x] != 0))"
NO_STORE_OF_ZEROS = (
    "sum = 0;", "sum = 0; int any = 0;", WHOLE, "any |= __syncthreads_or(b[y][x] != 0); //",
    "if (row < M &&", "if (any && row < M &&",
)  # fmt: skip
STRIDED = (
    "int K) {",
    """int K, int batch, int strideA, int strideB, int strideC) {
    A += blockIdx.z * strideA, B += blockIdx.z * strideB, C += blockIdx.z * strideC;""",
)
FAULTS = {
    "no barrier after the loads": (("tiled", WHOLE, "//"), "race", "sum +=",
        "between lines 12 and 16"),
    "no barrier after the sums": (("tiled", READ, "//"), "race", "sum +=", "after line 16"),
    "an early return": (
        ("tiled", "float sum = 0;", "float sum = 0; if (row >= M || col >= N) return;"),
        "divergent-barrier", WHOLE, "Let threads past the edge stay",
    ),
    "a barrier in a branch": (
        ("tiled", READ, f"if (x < 8) {READ}"), "divergent-barrier", "if (x < 8)",
        "must reach the same",
    ),
    "a shared overrun": (("tiled", "k < TILE", "k <= TILE"), "out-of-bounds", "sum +=",
        "out of bounds"),
    "a local overrun": (
        ("tiled", "float sum = 0;", "float sum = 0, mine[4], more[4]; mine[x % 5] = more[0] = 0;"),
        "out-of-bounds", "mine[x % 5]", "mine[4], out of bounds: its size is [4]",
    ),
    "no guard": (
        ("tiled", "row < M && first + x < K", "first + x < K"),
        "out-of-bounds", "a[y][x] =", "only on whole tiles, where M is a multiple of 16, and",
    ),
    "no zeros at the edge": (
        ("tiled", "a[y][x] = row < M && first + x < K ? A[row * K + first + x] : 0;",
         "if (row < M && first + x < K) a[y][x] = A[row * K + first + x];"),
        "uninitialised", "sum +=", "with zeros past",
    ),
    "a sum that is never set": (("tiled", "sum = 0", "sum"), "uninitialised", "sum +=",
        "from zero"),
    "the last term": (("naive", "sum +=", "sum ="), "last-term", "sum = A", "only the last term"),
    "the last tile": (("tiled", WHOLE, f"sum = 0; {WHOLE}"), "missing-terms", "sum +=",
        "only the last 16"),
    "a short loop": (("naive", "k < K;", "k < K - 1;"), "missing-terms", "sum +=",
        "stops after 127 of its 128"),
    "the other row length": (
        ("tiled", "(first + y) * N", "(first + y) * K"), "wrong-stride", "b[y][x] =",
        "only where K = N",
    ),
    "no leading dimension": (("naive", "row * lda", "row * K"), "wrong-stride", "sum +=",
        "gaps between the rows"),
    "another's leading dimension": (("naive", "k * ldb", "k * ldc"), "out-of-bounds", "sum +=",
        "gaps between the rows"),
    "no stride": (("tiled", *STRIDED, "z * strideA", "z * M * K"), "wrong-product", "sum +=",
        "or the matrices"),
    "no alpha where beta is 0": (
        ("naive", STORE, f"if (beta == 0) C[row * ldc + col] = sum; else {STORE}"),
        "wrong-scale", "beta == 0", "with beta = 0",
    ),
    "no beta where alpha is 1": (
        ("naive", STORE, f"if (alpha == 1 && beta) C[row * ldc + col] += sum; else {STORE}"),
        "wrong-scale", "alpha == 1", "with alpha = 1",
    ),
    "no sum where both are 1": (
        ("naive", STORE, f"if (alpha == 1 && beta == 1) C[row * ldc + col] = sum; else {STORE}"),
        "wrong-scale", "alpha == 1", "with alpha = beta = 1",
    ),
    "a wrong sign where nothing is scaled": (
        ("naive", STORE, f"if (alpha == 1 && !beta) C[row * ldc + col] = -sum; else {STORE}"),
        "wrong-scale", "alpha == 1", "with alpha = 1 and beta = 0",
    ),
    "a zero ends the sum": (("naive", SUM, f"{{ {A_IS_ZERO} break; {SUM} }}"), "wrong-product",
        "break", "with zeros in the operands"),
    "a zero skips a step": (
        ("naive", SUM, f"{{ {A_IS_ZERO} continue; sum += A[row * lda + k] * B[col]; B += ldb; }}"),
        "wrong-product", "continue", "right where no element is zero",
    ),
    "a zero is never passed": (("naive", "k++", "", SUM, f"{{ {A_IS_ZERO} continue; {SUM} k++; }}"),
        "hang", "", "with zeros"),
    "a zero skips a barrier": (
        ("tiled", READ, f"if (row < M && first < K - x && !a[y][x]) continue; {READ}"),
        "divergent-barrier", "__syncthreads", "with zeros",
    ),
    "a tile of zeros ends the sum": (("tiled", WHOLE, f"{TILE_IS_ZERO} break; //"), "wrong-product",
        "sum +=", "with zeros"),
    "a tile of zeros is not stored": (("tiled", *NO_STORE_OF_ZEROS), "never-written", "if (any",
        "with zeros"),
    "no beta": (("naive", "beta * C", "C"), "wrong-scale", "C[row", "should be 3 times"),
    "the transpose": (("tiled", *SQUARE, "C[row * N + col]", "C[col * N + row]"), "transposed",
        "C[col", "transpose"),
    "swapped operands": (
        ("tiled", *SQUARE, "? A[", "? @[", "? B[", "? A[", "? @[", "? B["), "swapped-operands",
        "sum +=", "B @ A",
    ),
    "integers in a float": (("tiled", "float*", "int*"), "narrow-sum", "float sum",
        "summed in a float"),
    "floats in an integer": (("tiled", "float sum", "int sum"), "narrow-sum", "int sum",
        "drops their fractions"),
    "halves in half": (("tiled", *HALVES), "narrow-sum", "half sum", "summed in half"),
    "no wait": (("pipelined", "wait_prior(1)", "wait_prior(2)"), "missing-wait", "sum +=",
        "copy on line 13"),
    "a loop with no end": (("naive", "k++", "k += 0"), "hang", "", "never leaves"),
    "a changed operand": (
        ("warp_rows", "const double* matrix", "double* matrix", "y[row] = sum",
        "y[row] = matrix[row * cols] = sum"),
        "changed-input", "", "changes its operand matrix",
    ),
    "a misaligned vector": (
        ("naive", "float sum = 0;", "float4 four = *(const float4*)(A + 1); float sum = 0 * "
        "four.x;"),
        "misaligned", "float4", "16 bytes at A[1]",
    ),
}  # fmt: skip

RIGHT = {
    "tiled": (("tiled",), {}, "C = A @ B in float32, row-major; launched as --block 16x16"),
    "BLAS": (("naive",), {}, "C = alpha * A @ B + beta * C"),
    "pipelined": (("pipelined",), {}, "in int32"),
    "vector": (("warp_rows",), {}, "y = matrix @ x in float64"),
    "N is the inner size": (("tiled", "int N, int K", "int K, int N", "K", "@", "N", "K", "@", "N"),
        {}, "N = K, K = N"),
    "column-major": (
        ("naive", "row * lda + k", "k * lda + row", "k * ldb + col", "col * ldb + k",
        "row * ldc + col", "col * ldc + row"),
        {}, "column-major",
    ),
    "B transposed": (("tiled", "(first + y) * N + col", "col * K + first + y"), {},
        "with B column-major"),
    "a stated layout": (("tiled", *SQUARE, "C[row * N + col]", "C[col * N + row]"),
        {"layout": "row,row,col"}, "with C column-major"),
    "x over the rows": (("tiled", "blockIdx.y", "@", "blockIdx.x", "blockIdx.y", "@", "blockIdx.x"),
        {}, "'ceil(M/16),ceil(N/16)'"),
    "a template": (
        ("tiled", "#define TILE 16", "template <class T, int TILE>", "float", "T"),
        {"kernel": "tiled<short, 8>"}, "in int16",
    ),
    "halves in a float": (
        ("tiled", *HALVES, "half sum", "float sum", "a[y][k] * b[k][x]",
        "float(a[y][k]) * float(b[k][x])"), {}, "in float16",
    ),
    "a batch": (
        ("tiled", "int K) {", "int K, int batch) { int z = blockIdx.z; "
        "A += z * M * K, B += z * K * N, C += z * M * N;"),
        {}, "3 of 32×64×48",
    ),
    "a strided batch, with B transposed": (
        ("tiled", *STRIDED, "(first + y) * N + col", "col * K + first + y"), {}, "B column-major"),
    "no gaps, by an assertion": (("naive", "float sum", "assert(lda == K); float sum"), {},
        "row-major"),
    "zeros are skipped": (("naive", SUM, f"{{ {A_IS_ZERO} continue; {SUM} }}"), {}, "row-major"),
    "tiles of zeros are skipped": (("tiled", WHOLE, f"{TILE_IS_ZERO} continue; //"), {},
        "row-major"),
    "zeros are not added": (("tiled", "col < N) C", "col < N && sum) C", "] = sum", "] += sum"), {},
        "C = A @ B + C"),
    "a bias": (("tiled", "float* C", "const float* shift, float* C", "= sum;",
        "= sum + shift[col];"), {}, "C = A @ B"),
    "fixed sizes": (("tiled", ", int M, int N, int K", "", "#define",
        "const int M = 24, N = 40, K = 56;\n#define"), {}, "24×56×40"),
    "only the claimed size": (("tiled", "row < M && ", ""), {"size": ["32x7x5", (16, 16, 16)]},
        "32×7×5, 16×16×16"),
    "a stated launch": (
        ("tiled", "#define TILE 16", "", "__shared__ float a[TILE][TILE]",
        "extern __shared__ float a[][TILE]"),
        {"block": "8x8", "grid": "(N+7)/8,ceil(M/8)", "shared": 256, "defines": {"TILE": 8}},
            "row-major",
    ),
    "stated roles": (
        ("tiled", "int K) {", "int K, int step, int skip) {", "k++", "k += step + skip"),
        {"roles": {"step": 1, "skip": 0}}, "step = 1",
    ),
    "host code beside it": (
        ("tiled", "#define", '#include <iostream>\nvoid greet() { std::cout << "}"; }\n#define'),
        {}, "row-major",
    ),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gets_its_one_cause(fault, tmp_path):
    change, *expected = FAULTS[fault]
    assert_errors(check_text(changed(*change), tmp_path), expected)


@pytest.mark.parametrize("kernel", RIGHT)
def test_a_right_kernel_passes_and_is_told_what_it_was_taken_for(kernel, tmp_path, monkeypatch):
    change, settings, words = RIGHT[kernel]
    if nvcc := shutil.which("nvcc"):  # Its headers may be the only ones.
        (tmp_path / "nvcc").symlink_to(nvcc)
    monkeypatch.setenv("PATH", str(tmp_path))  # It needs no compiler of the system's.
    report = check_text(changed(*change), tmp_path, **settings)
    assert report, report
    assert words in "\n".join(report.checked)


def test_a_fault_does_not_hide_the_block_that_the_source_names(tmp_path):
    report = check_text(changed(*FAULTS["a barrier in a branch"][0]), tmp_path)
    assert "launched as --block 16x16" in report.checked[0]
    assert "32×64×48" in report.checked[1]


def test_a_sample_of_the_blocks_shows_what_zeros_leave_unwritten(tmp_path):
    report = check_text(changed("tiled", *NO_STORE_OF_ZEROS), tmp_path, size=256)
    assert_errors(report, ("never-written", "", "zeros in the operands"))


def test_the_vector_example():
    assert_errors(
        matmill.check(EXAMPLES / "vector_wrong.cu"),
        ("diagonal", "y[row] +=", "4,032 of the 4,096 elements of a are never read"),
        ("race", "if (row < n && col < n)", "+= is a read and then a write"),
    )
    assert matmill.check(EXAMPLES / "vector_right.cu")


@needs_host_code
def test_the_example_of_a_host_function():
    assert_errors(
        matmill.check(EXAMPLES / "patches_wrong.cu"),
        ("never-written", "int top =", "lacks a factor of 2"),
        ("carried-sum", "float sum = 0", "carried over from the previous element"),
    )
    assert matmill.check(EXAMPLES / "patches_right.cu")


@needs_host_code
def test_a_host_function_may_copy_for_itself_and_refuse_sizes(tmp_path):
    function = """
        #include <cassert>
        void solve(const float* a, const float* b, float* c, int m, int n, int k) {
          assert(k % 4 == 0);
          float* all;
          cudaMalloc(&all, 4 * (m * k + k * n + m * n));
          cudaMemcpy(all, a, 4 * m * k, cudaMemcpyHostToDevice);
          cudaMemcpy(all + m * k, b, 4 * k * n, cudaMemcpyHostToDevice);
          tiled<<<dim3((n + 15) / 16, (m + 15) / 16), dim3(16, 16)>>>(all, all + m * k, all + m * k + k * n, m, n, k);
          cudaMemcpy(c, all + m * k + k * n, 4 * m * n, cudaMemcpyDeviceToHost);
          cudaFree(all);
        }
    """  # noqa: E501
    report = check_text(changed("tiled") + function, tmp_path)
    assert report, report
    assert "refused-size" in [x.kind for x in report.findings]


@needs_host_code
def test_a_block_that_grows_with_the_matrix_and_a_kernel_that_nothing_launches(tmp_path):
    function = """
        __global__ void spare(float* x) { x[-1] = 0; }
        auto solve(const float* a, const float* b, float* c, int m, int n, int k) -> void {
          naive<<<dim3(1, m), n>>>(m, n, k, 1, a, k, b, n, 0, c, n);
        }
    """
    report = check_text(changed("naive", " + beta * C[row * ldc + col]", "") + function, tmp_path)
    assert_errors(report, ("illegal-launch", "<<<", "1,030 threads"))
    assert report.checked[-1] == "not checked, since nothing launched them: spare"


@pytest.mark.parametrize(
    ("grid", "block", "kind", "words"),
    [
        ("N/16,M/16", "16x16", "never-written", "rounded down"),
        ("ceil(M/16),ceil(N/16)", "16x16", "never-written", "x and y are swapped"),
        ("1,1", "64x64", "illegal-launch", "4,096 threads"),
    ],
)
def test_a_wrong_launch(grid, block, kind, words):
    report = matmill.check(KERNELS / "tiled.cu", block=block, grid=grid, size="40x8x70")
    assert_errors(report, (kind, "", words))


def test_one_block_may_not_clear_what_others_add_to(tmp_path):
    store = "{ if (!blockIdx.z) C[row * N + col] = 0;\natomicAdd(C + row * N + col, sum); }"
    split = "first = 0", "first = blockIdx.z * TILE", "first += TILE", "first += 2 * TILE"
    text = changed("tiled", *split, "C[row * N + col] = sum;", store)
    report = check_text(text, tmp_path, block="16x16", grid="ceil(N/16),ceil(M/16),2")
    assert_errors(report, ("race", "atomicAdd", "which writes it on line 19"))


def test_notes_on_speed(tmp_path):
    slow = changed(
        "tiled",
        "x = threadIdx.x",
        "x = threadIdx.y",
        "y = threadIdx.y",
        "y = threadIdx.x",
        "TILE 16",
        "TILE 32",
    )
    notes = {x.kind: x for x in check_text(slow, tmp_path).findings}
    assert "32 sectors of 32 bytes, where 4 would do" in notes["uncoalesced"].message
    assert notes["bank-conflict"].message.startswith("32-way")
    assert re.search(r"[23]\.\d+ times the", notes["traffic"].message)
    fast = check_text(changed("tiled", "TILE 16", "TILE 32"), tmp_path)
    assert [x.kind for x in fast.findings] == ["traffic"]


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (("naive", "float sum = 0;", "float sum = 0"), 2, 'mine.cu(7): error: expected a ";"'),
        (("naive", "float sum = 0;", 'float sum = 0; asm("pmevent 1;");'), 3,
            "mine.cu:6: not checked: the emulator cannot run the instruction pmevent"),
        (("naive", "float sum = 0;", "float sum = 0; free(malloc(4));"), 3,
            "the device function malloc"),
        (("naive", "__global__", "template <int T> __global__"), 2, "name a template's instance"),
        (("warp_rows", "const double* x, ", "", "x[col]", "1"), 3, "no three pointers"),
    ],
)  # fmt: skip
def test_what_cannot_be_checked_does_not_pass(change, status, words, tmp_path):
    report = check_text(changed(*change), tmp_path)
    assert (report.status, bool(report)) == (status, False)
    assert words in report.obstacle


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--size 3x4", "is not like 64x32x48"),
        ("--size 99999x99999x1", "too large"),
        ("--block 0", "is not like 256 or 16x16"),
        ("--grid __import__('os')", "cannot work out"),
        ("--grid 9**9**9", "9 ** 9 ** 9 is unknown"),
        ("--shared 0-1", "not a count of bytes"),
        ("--shared 1,2", "should be one number"),
        ("--kernel other", "it has tiled"),
        ("--kernel a;b", "is not a name"),
        ("--role width=N", "has no parameter width"),
        ("--layout diagonal", "is not like row"),
        ("-D a-b", "is not like NAME"),
        ("-I nowhere", "No such file"),
    ],
)
def test_bad_flags(arguments, words, capsys):
    assert cli.run(["check", str(KERNELS / "tiled.cu"), *arguments.split()]) == 2
    assert words in "".join(capsys.readouterr())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_command_prints_lines_as_a_compiler_does_and_json(encoding, tmp_path, capsys):
    text = changed("naive", "sum +=", "sum = /* é \x1b[2J */").replace("\n", "\r\n")
    (path := tmp_path / "my kernel.cu").write_bytes(text.encode(encoding))
    assert cli.run(["check", str(path)]) == 1
    out = capsys.readouterr().out
    assert out.startswith(f"{path}:8: error: each result is only the last term")
    assert "\x1b" not in out
    assert cli.run(["check", str(path), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["status"], report["findings"][0]["line"]) == (1, 8)


def test_printing_every_term_is_no_hang_but_printing_for_ever_is(tmp_path):
    printing = changed("naive", "sum +=", 'printf("%d", k), sum +=')
    assert check_text(printing, tmp_path, size=8)
    endless = changed("naive", "float sum = 0;", 'float sum = 0; while (K) printf("%d", row);')
    assert [x.kind for x in check_text(endless, tmp_path, size=8).errors] == ["hang"]


@pytest.mark.parametrize("settings", [{"block": "2000x2000"}, {"shared": 2**50}], ids=str)
def test_a_launch_far_past_the_limits_is_only_illegal(settings):
    report = matmill.check(KERNELS / "naive.cu", size=8, **settings)
    assert [x.kind for x in report.errors] == ["illegal-launch"], report


def test_the_limits_hold_for_sizes_in_the_source(tmp_path):
    text = changed("naive", "int M, int N, int K, ", "", "__global__", "#define K N\n__global__")
    assert "is too large" in check_text(text, tmp_path, defines={"M": 10**6, "N": 10**6}).obstacle
    text = "__device__ char big[1 << 27];" + changed("naive", "sum = 0", "sum = big[row]")
    assert "take 128 MiB" in check_text(text, tmp_path, memory_limit="64MiB").obstacle


@pytest.mark.skipif(os.name != "posix", reason="Windows has no such names")
@pytest.mark.parametrize("kernel", ["naive", pytest.param("launch", marks=needs_host_code)])
def test_names_and_macros_stay_text(kernel, tmp_path, monkeypatch):
    name = "-a $(touch ran) `touch ran`;'é\\n,\n"
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / name).mkdir()
    (header := folder / "naive.h").write_text(changed("naive", "sum +=", "sum ="))
    (tmp_path / f"{name}.cu").write_text("""#include <naive.h>
        static_assert(sizeof(WORDS) == sizeof("$(touch ran), -DX"));
        void launch(int M, int N, int K, const float* A, const float* B, float* C) {
          naive<<<1, dim3(8, 8)>>>(M, N, K, 1, A, K, B, N, 0, C, N);
        }""")
    defines = {"END": "\\", "WORDS": '"$(touch ran), -DX"'}
    report = matmill.check(f"{name}.cu", kernel=kernel, size=8, includes=name, defines=defines)
    assert [(x.line, header.samefile(x.file)) for x in report.errors] == [(8, True)], report
    assert not list(tmp_path.rglob("ran"))
    with pytest.raises(ValueError, match="double quote"):
        matmill.check(header.rename('a"b.cu'))
    with pytest.raises(ValueError, match="is not like NAME"):
        matmill.check(f"{name}.cu", defines="X=1\r#error")


@needs_host_code
def test_no_shell_sees_an_odd_temporary_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "$x").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    assert "set TMPDIR" in matmill.check(EXAMPLES / "rectangle_right.cu").obstacle


def test_a_check_that_takes_too_long_says_so():
    report = matmill.check(KERNELS / "naive.cu", size="2000x2000x2000", timeout=1)
    assert report.status == 3
    assert "has not ended after 1 s" in report.obstacle


@pytest.mark.gpu
@pytest.mark.parametrize(
    "path",
    [
        KERNELS / "naive.cu",
        KERNELS / "warp_rows.cu",
        EXAMPLES / "patches_right.cu",
        EXAMPLES / "square_right.cu",
    ],
)
def test_a_right_kernel_is_run_and_timed_on_the_gpu(path):
    report = matmill.check(path)
    assert report, report
    assert re.search(
        r"is right, and takes .*; matmill takes .*, and the floor is", report.checked[-1]
    ), report
