// An epilogue that stages a tile of the result in shared memory, to store it at any alignment.
//
// Memory is written in sectors of 32 bytes, and writing part of one is slow. So each row lies here
// as far from a multiple of 16 bytes as it does in memory, and leaves as whole sectors but for its
// two ends. Rows that follow each other with no gap leave as one.
#include "epilogue.cuh"

// WORKERS threads share the tile: a block, or a warp.
template <int ROWS, int COLS, int WORKERS>
struct StagedOutput {
  using Element = Output::Element;
  static constexpr int VECTOR = 16 / sizeof(Element), SECTOR = 2 * VECTOR;
  static constexpr int PITCH = ceil_div(COLS, SECTOR) * SECTOR + VECTOR;
  struct alignas(16) Storage {
    Element elements[ROWS * (PITCH + VECTOR)];
  };

  const Output& out;
  Element* const corner;
  const int rows, cols, stride = out.row_stride;
  const bool is_contiguous = cols == stride && cols % SECTOR;
  const int pitch = is_contiguous ? cols : PITCH + (stride & VECTOR - 1);
  Element* staged;

  INLINE StagedOutput(Storage& storage, const Output& out, int row, int col)
      : out(out),
        corner(out.first + row * out.row_stride + col),
        rows(valid_count(row, out.m, ROWS)),
        cols(valid_count(col, out.n, COLS)),
        staged(storage.elements + (element_address(corner) & VECTOR - 1)) {}

  // Stages N neighbours, from a column that N divides.
  template <int N>
  INLINE void put(int row, int col, const Accumulator* acc) const {
    constexpr int WIDTH = smaller(N, OUT_WIDTH);
    UNROLL
    for (int i = 0; i < N; i += WIDTH) {
      const int valid = cols - col - i;
      Vector<Element, WIDTH> old = {}, values = {};
      if constexpr (HAS_BETA && !SPLIT_K)
        old = load_partial<WIDTH>(corner + int64(row) * stride + col + i, row < rows ? valid : 0);
      UNROLL
      for (int j = 0; j < WIDTH; ++j) values.set(j, out.finish(acc[i + j], old[j]));
      if (valid > 0) store(staged + row * pitch + col + i, values);
    }
  }

  // Every worker calls this, once all have been put.
  INLINE void copy_out(uint32 worker) const {
    if (is_contiguous) {
      copy_runs<1>(worker, 1, rows * cols, rows * cols / VECTOR);
    } else {
      copy_runs<ROWS>(worker, rows, cols, ceil_div(COLS, VECTOR));
    }
  }

 private:
  // Runs that are PERIOD apart begin at the same offset in a sector, so a thread finds it once.
  template <int MOST_RUNS>
  INLINE void copy_runs(uint32 worker, int runs, int length, uint32 vectors) const {
    constexpr int PERIOD = smaller(larger(SECTOR, 16), MOST_RUNS);
    const auto head = [&](int run) -> int {
      return -(element_address(corner) + run * uint32(stride)) % SECTOR;
    };
    const auto tail = [&](int run) {
      return head(run) + (larger(length - head(run), 0) & -SECTOR);
    };
    const auto copy = [&](auto values, int run, int at) {
      constexpr int WIDTH = sizeof values / sizeof(Element);
      const Element* from = staged + run * pitch + at;
      Element* to = corner + int64(run) * stride + at;
      UNROLL
      for (int i = 0; i < MOST_RUNS; i += PERIOD)
        if (i < runs - run)
          store(offset_by(to, stride * int(sizeof(Element)), i), load<WIDTH>(from + i * pitch));
    };
    for (uint32 i = worker; i < PERIOD * vectors; i += WORKERS) {
      const int run = PERIOD > 1 ? i / vectors : 0, at = head(run) + (i - run * vectors) * VECTOR;
      if (at < tail(run)) copy(Vector<Element, VECTOR>{}, run, at);
    }
    if ((element_address(corner) | stride | length) % SECTOR == 0) return;
    for (uint32 i = worker; i < PERIOD * 2 * SECTOR; i += WORKERS) {
      const int run = i / (2 * SECTOR), step = i % SECTOR;
      const int at = i & SECTOR ? tail(run) + step : step < head(run) ? step : length;
      if (at < length) copy(Vector<Element, 1>{}, run, at);
    }
  }

  static INLINE uint32 element_address(const Element* element) {
    return reinterpret_cast<uint64>(element) / sizeof(Element);
  }
};
