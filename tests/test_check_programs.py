"""`check` on whole programs."""

import pytest
from checking import EXAMPLES, assert_errors, changed, check_text, needs_host_code

import matmill

pytestmark = [pytest.mark.emulator, needs_host_code]

LAUNCH = "multiply<<<grid, block>>>(d_a, d_b, d_c, m, k, n);"
COPY_BACK = "cudaMemcpy(c.data(), d_c, m * n * sizeof(float), cudaMemcpyDeviceToHost);"
SUM, STORE = "sum += A[row * K + k] * B[k * N + col];", "C[row * N + col] = sum;"
CLEARED = "dim3 block", "cudaMemset(d_c, 0, 4 * m * n); dim3 block"


def scaling(branch, scalars):
    """The changes that give it an alpha and a beta, and a branch for some of their values."""
    return (
        "int N) {", "int N, float alpha, float beta) {", "m, k, n);", f"m, k, n, {scalars});",
        STORE, f"float& c = C[row * N + col]; {branch} else c = alpha * sum + beta * c;", *CLEARED,
    )  # fmt: skip


FAULTS = {
    "too many threads": (("block(16, 16)", "block(40, 40)"), "illegal-launch", "<<<",
        "1,600 threads"),
    "a host pointer": (("(d_a, d_b, d_c", "(a.data(), d_b, d_c"), "host-pointer", "<<<",
        "through A"),
    "freed memory": (("dim3 block", "cudaFree(d_b);\ndim3 block"), "freed-memory", "sum +=",
        "freed on line 22"),
    "a short copy": (("a.data(), m * k * sizeof(float)", "a.data(), m * k"), "bad-copy", "d_a",
        "400 bytes of 1,600"),
    "a short copy back": (("d_c, m * n * sizeof(float), cuda", "d_c, m * n, cuda"), "bad-copy",
        "c.data()", "400 of the result's 1,600"),
    "a long copy": (("c(m * n)", "c(m)"), "bad-copy", "c.data()", "has only 80"),
    "the other direction": (("DeviceToHost", "HostToDevice"), "bad-copy", "c.data()",
        "its source is the device's"),
    "a result that is not cleared": (("] = sum", "] += sum"), "uninitialised", "+= sum",
        "cudaMemset"),
    "hidden by constants": (("B[k * N + col]", "B[col * N + k]"), "transposed", "sum +=",
        "A @ B.T"),
    "swapped arguments": (("(d_a, d_b, d_c", "(d_b, d_a, d_c"), "swapped-operands", "<<<", "B @ A"),
    "the device's memory on the host": (("c.back()", "d_c[0]"), "host-crash", "d_c[0]",
        "reads the device's memory"),
    "an overrun on the host": (("c.back()", "c.data()[m * n]"), "host-crash", "return",
        "allocation of 1,600 bytes"),
    "no wait for managed memory": (
        ("cudaMalloc(&d_c", "cudaMallocManaged(&d_c", COPY_BACK, "", "c.back()", "d_c[0]"),
        "host-crash", "d_c[0]", "cudaDeviceSynchronize",
    ),
    "a mistake with no name": (("B[k * N + col]", "B[k * N + row]"), "wrong-product", "sum +=",
        "wrong on random values"),
    "a guard that stops every thread": (
        ("row >= M", "row >= 0", LAUNCH, f"cudaMemset(d_c, 0, 4 * m * n); {LAUNCH}"),
        "never-written", "void multiply", "writes nothing",
    ),
    "a zero ends the sum": ((SUM, f"{{ if (!A[row * K + k]) break; {SUM} }}"), "wrong-product",
        "break", "with zeros in the operands"),
    "a zero is not stored": (
        (SUM, f"{SUM} for (int k = 0; !A[row * K + k];) if (++k == K) return;"), "never-written",
        STORE, "with zeros in the operands",
    ),
    "a branch for alpha = 1": (scaling("if (alpha == 1) c = sum;", "1, 0"), "wrong-scale",
        "alpha == 1", "with alpha = beta = 1"),
    "a branch for no scaling": (scaling("if (alpha == 1 && !beta) c = -sum;", "1, 0"),
        "wrong-scale", "alpha == 1", "with alpha = 1 and beta = 0"),
    "a branch for adding": (scaling("if (alpha == 1 && beta == 1) c += 2 * sum;", "1, 1"),
        "wrong-scale", "alpha == 1", "with alpha = beta = 1"),
    "a branch for its own alpha": (scaling("if (alpha < 0) c = sum;", "-1, 0"), "wrong-scale",
        "alpha < 0", "with alpha = -1 and beta = 0"),
    "its own check": (("6 * k", "7 * k"), "exit-status", "", "status 1"),
}  # fmt: skip


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gets_its_one_cause(fault, tmp_path):
    change, *expected = FAULTS[fault]
    assert_errors(check_text(changed("program", *change), tmp_path), expected)


@pytest.mark.parametrize(
    "change",
    [(STORE, f"if (sum) {STORE}", *CLEARED), scaling("if (beta == 1 && !sum) return;", "1, 1")],
    ids=["cleared", "added to"],
)
def test_zeros_need_not_be_stored_where_the_result_is_there_already(change, tmp_path):
    report = check_text(changed("program", *change), tmp_path)
    assert_errors(report)
    assert "@ B" in report.checked[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("square", [("host-stack", "int a[N * N]", "past 1 MiB on Windows"),
            ("never-written", "dim3 grid", "rounded down"),
                ("narrow-sum", "float sum", "summed in a float")]),
        ("rectangle", [("never-written", "dim3 grid",
            "swapped: x must cover what the kernel takes from blockIdx.x. It is also rounded "
            "down")]),
        ("batch", [("missing-offset", "sum +=", "every product uses the first matrix of many")]),
    ],
)  # fmt: skip
def test_the_examples(name, expected):
    assert_errors(matmill.check(EXAMPLES / f"{name}_wrong.cu"), *expected)
    assert_errors(matmill.check(EXAMPLES / f"{name}_right.cu"))


def test_input_arguments_streams_events_symbols_printf_and_cublas(tmp_path):
    rest = """
        cudaStream_t stream; cudaEvent_t start, end; cublasHandle_t handle; float ms, *pinned;
        cudaStreamCreate(&stream), cudaEventCreate(&start), cudaEventCreate(&end), cublasCreate(&handle);
        cudaMallocHost(&pinned, 4 * m * n);
        cudaEventRecord(start, stream);
        for (int row = 0; row < m; row += 8)  // In parts, none of which writes all of C.
          multiply<<<dim3(grid.x, 1), dim3(16, 8), 0, stream>>>(d_a + row * k, d_b, d_c + row * n, 8, k, n);
        cudaMemcpyAsync(pinned, d_c, 4 * m * n, cudaMemcpyDeviceToHost, stream);
        cudaEventRecord(end, stream), cudaEventSynchronize(end), cudaEventElapsedTime(&ms, start, end);
        cudaMemcpyToSymbol(first, pinned, 4);
        greet<<<1, 2>>>();
        cudaDeviceSynchronize();
        std::cout << argv[1] << " " << calls << " " << SHOUT << std::endl;
        const float one = 1, zero = 0;
        cudaMemset(d_c, 0, 4 * m * n), cudaMemset(nullptr, 0, 0);
        cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, n, m, k, &one, d_b, n, d_a, k, &zero, d_c, n);
    """  # noqa: E501
    before = """
        #include <cublas_v2.h>
        __constant__ float first;
        __managed__ int calls = 10;
        __global__ void greet() { printf("%s %d %5.1f %lld%%\\n", "thread", threadIdx.x, first, -1ll), atomicAdd(&calls, 1); }
        int main"""  # noqa: E501
    text = changed(
        "program",
        LAUNCH,
        rest,
        "int main",
        before,
        "k = 20, n = 20;",
        "k, n; std::cin >> m >> k >> n;",
    )
    report = check_text(
        text, tmp_path, input="24 5 7", arguments=["$HOME;"], defines=['SHOUT="`a b`"']
    )
    assert_errors(report)
    assert sorted(report.output.splitlines()) == [
        "$HOME; 12 `a b`",
        "thread 0  30.0 -1%",
        "thread 1  30.0 -1%",
    ]
    assert "3 times: C = A @ B in float32, row-major, at 8×5×7" in report.checked[0]
    assert "timings" in [x.kind for x in report.findings]


def test_what_is_no_plain_product_is_not_called_a_wrong_one(tmp_path):
    others = """
        __global__ void add(const float* a, const float* b, float* c, int n) { c[threadIdx.x] = a[threadIdx.x] + b[threadIdx.x]; }
        __global__ void mul(const float* a, const float* b, float* c, int n) { c[threadIdx.x] += a[threadIdx.x] * b[threadIdx.x]; }
        __global__ void poly_mul(const float* a, const float* b, float* c, int n) {
          for (int i = 0; i <= threadIdx.x; i++) c[threadIdx.x] += a[i] * b[threadIdx.x - i];
        }
        int main"""  # noqa: E501
    launches = [f"{x}<<<1, 400>>>(d_a, d_b, d_c, 400);" for x in ("add", "mul", "poly_mul")]
    rest = LAUNCH, "".join([*launches, LAUNCH]), "] = sum", "] = fmaxf(sum, 0)"
    report = check_text(changed("program", "int main", others, *rest), tmp_path)
    assert_errors(report)
    assert sum("not taken for a product" in line for line in report.checked) == 4


def test_a_large_launch_is_sampled_and_says_so(tmp_path):
    report = check_text(
        changed("program", "20, k = 20, n = 20", "900, k = 800, n = 700"), tmp_path, timeout=30
    )
    assert_errors(report)
    assert "at 900×800×700; it is large, so only" in report.checked[0]


def test_a_host_that_hangs(tmp_path):
    report = check_text(
        changed("program", "dim3 block", "for (volatile int i = 0; i >= 0;) {}\ndim3 block"),
        tmp_path,
        timeout=18,
    )
    assert_errors(report, ("hang", "", "has not ended after 6 s"))


@pytest.mark.parametrize(
    ("change", "settings", "status", "words"),
    [
        ((LAUNCH, ""  , COPY_BACK, ""), {}, 3, "launched no kernel"),
        ((LAUNCH, "cudaGraph_t graph; cudaGraphCreate(&graph, 0);"), {}, 3,
            "cannot run cudaGraphCreate"),
        (("&d_c, m * n *", "&d_c, (1l << 40) *"), {}, 3, "the limit is 4 GiB"),
        ((LAUNCH, "void elsewhere(); elsewhere();"), {}, 2, "undefined reference to `elsewhere()'"),
        ((LAUNCH, "multiply<<<grid>>>();"), {}, 2, "mine.cu(23): error"),
    ],
)  # fmt: skip
def test_what_cannot_be_checked_does_not_pass(change, settings, status, words, tmp_path):
    report = check_text(changed("program", *change), tmp_path, **settings)
    assert report.status == status, report
    assert words in report.obstacle
