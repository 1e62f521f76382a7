"""Targets, and when their tests are skipped."""

import os

import hypothesis
import pytest

pytest.register_assert_rewrite("support", "checking")

import support  # noqa: E402

from matmill import DeviceError, planner  # noqa: E402
from matmill.kernels.tuned import family_of  # noqa: E402
from matmill.run.jobs import job_for  # noqa: E402
from matmill.runtime.emulator import require_nvrtc  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    # Kept between runs, and out of the user's own cache.
    os.environ.setdefault("MATMILL_CACHE_DIR", str(config.rootpath / ".pytest_cache" / "kernels"))
    if config.getoption("numprocesses", None):
        # The workers fill the cores. Each would also multiply, and compile ahead, on all of them.
        os.environ.setdefault("OMP_NUM_THREADS", "2")


# The classic strategies share their loads and their epilogue, and each kernel takes a compile. So
# each runs these of the shared tests, by parts of their ids, unless MATMILL_TEST_DEPTH is above 1.
_FOR_EVERY_CLASSIC = (
    "test_each_strategy_runs_on_the_devices_that_suit_it",
    "test_types_layouts_and_options[complex64-padded",
    "test_types_layouts_and_options[uint8-odd",
    "test_vectors",
    "test_strides_of_all_three_in_a_batch[reversed",
    "test_256_trues_are_true",
    "test_infinity[float32",
    "test_the_identity_changes_nothing[float32",
    "test_the_same_call_gives_the_same_bits",
    "test_offsets_past_32_bits",
    "test_work_goes_on_the_current_stream",
    "test_streams_do_not_share_scratch",
    "test_a_graph_is_replayed_on_new_values",
)


def _is_left_out(item):
    target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
    if getattr(target, "strategy", None) not in support.CLASSIC or "classic" in item.path.name:
        return False
    name = item.name.replace(f"{target}-", "").replace(f"-{target}", "")
    return not name.startswith(_FOR_EVERY_CLASSIC)


def pytest_collection_modifyitems(config, items):
    if int(os.environ.get("MATMILL_TEST_DEPTH", "1")) <= 1:
        config.hook.pytest_deselected(items=list(filter(_is_left_out, items)))
        items[:] = [item for item in items if not _is_left_out(item)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := support.why_no_gpu()):
        pytest.skip(reason)
    if item.get_closest_marker("emulator") and not os.environ.get("CI"):
        try:
            require_nvrtc()
        except DeviceError as error:
            pytest.skip(str(error))


@pytest.fixture(params=support.params(support.TARGETS))
def target(request):
    """Every strategy on every device of its kind, and the planner's choice on each."""
    return request.param


@pytest.fixture
def fresh_plans():
    """For a test that changes what plans depend on: none is reused, before it or after."""
    forget_plans()
    yield
    forget_plans()


def forget_plans():
    for cache in (job_for, planner.choose_for_list, planner.pick, planner.plan, family_of):
        cache.cache_clear()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")
