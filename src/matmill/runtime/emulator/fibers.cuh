// A thread block as fibers on one CPU thread.
//
// A fiber runs until it must wait at a barrier, so a warp gets as far ahead of the others as the
// barriers allow, and a missing one gives a wrong result every time. Odd blocks run backwards.
#undef _FORTIFY_SOURCE  // It forbids jumps between stacks.
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct dim3 {
  unsigned x, y, z;
};
static dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int STACK_BYTES = 128 << 10, SHARED_BYTES = 256 << 10, MOST_THREADS = 1024;
constexpr int MOST_PENDING = 2048;  // Launches from the device, as in CUDA.

struct Barrier {
  int arrived, generation;
};
struct Fiber {
  jmp_buf resume;
  bool started, finished;
  const Barrier* barrier;  // What it waits at, until that leaves `generation`.
  int generation;
};

static Fiber fibers[MOST_THREADS];
static Barrier block_barrier, warp_barriers[MOST_THREADS / 32];
static unsigned running, block_size;  // Threads are numbered along x, then along y.
static jmp_buf scheduler;
static void (*body)();
static const char* fault;
alignas(1024) static unsigned char dynamic_bytes[SHARED_BYTES];

[[noreturn]] static void fail(const char* why) {
  fault = why;
  _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void wait_at(Barrier& barrier, int expected) {
  Fiber& fiber = fibers[running];
  fiber.barrier = &barrier;
  fiber.generation = barrier.generation;
  if (++barrier.arrived == expected) barrier = {0, barrier.generation + 1};
  if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

static void enter() {
  body();
  fibers[running].finished = true;
  _longjmp(scheduler, 1);
}

// Gives a thread its turn, and says whether it could take it.
__attribute__((noinline)) static bool take_turn(int thread, char* stacks) {
  Fiber& fiber = fibers[thread];
  if (fault || fiber.finished) return false;
  if (fiber.started && fiber.barrier->generation == fiber.generation) return false;
  running = thread, threadIdx = {thread % blockDim.x, thread / blockDim.x, 0};
  if (_setjmp(scheduler)) return true;
  if (fiber.started) _longjmp(fiber.resume, 1);
  fiber.started = true;
  static ucontext_t context;
  if (!context.uc_stack.ss_sp) getcontext(&context);
  context.uc_stack.ss_sp = stacks + size_t(thread) * STACK_BYTES;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, enter, 0);
  setcontext(&context);
  return true;
}

static bool run_warp(int warp, bool backwards, char* stacks) {
  bool moved = false;
  for (bool again = true; again; moved |= again) {
    again = false;
    for (int lane = 0; lane < 32; ++lane) {
      const unsigned thread = 32 * warp + (backwards ? 31 - lane : lane);
      again |= thread < block_size && take_turn(thread, stacks);
    }
  }
  return moved;
}

static void run_block(char* stacks) {
  const int warps = (block_size + 31) / 32;
  const bool backwards = (blockIdx.x + blockIdx.y) % 2;
  block_barrier = {};
  memset(warp_barriers, 0, sizeof warp_barriers);
  for (unsigned t = 0; t < block_size; ++t) fibers[t].started = fibers[t].finished = false;
  for (bool moved = true; moved;) {
    moved = false;
    for (int w = 0; w < warps; ++w)
      moved |= run_warp(backwards ? warps - 1 - w : w, backwards, stacks);
  }
  for (unsigned t = 0; t < block_size && !fault; ++t)
    if (!fibers[t].finished) fault = "threads wait at a barrier that others never reach";
}

template <class... Parameters>
static void call(void (*kernel)(Parameters...), void** values) {
  auto read = [&](auto value) {
    memcpy(&value, *values++, sizeof value);
    return value;
  };
  struct InOrder {  // Braces evaluate left to right, which a plain call does not promise.
    InOrder(void (*kernel)(Parameters...), Parameters... parameters) { kernel(parameters...); }
  };
  InOrder{kernel, read(Parameters{})...};
}

struct Grid {
  dim3 blocks, threads;
  unsigned shared;
  void (*body)();
  void* parameters;
};

// The grids that a kernel has launched. They run once it has ended.
static Grid children[MOST_PENDING];
static int pending;
static void* parameters;
static char* all_stacks;  // Children take over their parent's.
static unsigned stack_count;

static void run_grid(const Grid& grid) {
  gridDim = grid.blocks, blockDim = grid.threads, block_size = blockDim.x * blockDim.y;
  body = grid.body, parameters = grid.parameters;
  if (block_size > stack_count) {
    free(all_stacks), stack_count = block_size;
    all_stacks = static_cast<char*>(malloc(size_t(stack_count) * STACK_BYTES));
  }
  if (!all_stacks) fault = "there is no memory for the threads' stacks";
  for (size_t block = 0; block < size_t(gridDim.x) * gridDim.y && !fault; ++block) {
    blockIdx = {unsigned(block % gridDim.x), unsigned(block / gridDim.x), 0};
    memset(dynamic_bytes, 0xff, grid.shared + 1);  // Unwritten shared memory reads as NaN.
    run_block(all_stacks);
    if (dynamic_bytes[grid.shared] != 0xff) fault = "a write went past the block's shared memory";
  }
}

// Runs a grid and its children, and returns null or what went wrong.
template <auto KERNEL>
static const char* launch(dim3 blocks, dim3 threads, unsigned shared, void** values) {
  fault = nullptr, pending = 0;
  auto kernel = [] { call(KERNEL, static_cast<void**>(parameters)); };
  run_grid({blocks, threads, shared, kernel, values});
  for (int child = 0; child < pending; ++child) run_grid(children[child]), free(parameters);
  free(all_stacks), all_stacks = nullptr, stack_count = 0;
  return fault;
}

}  // namespace emulator
