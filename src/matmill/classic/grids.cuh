// Where a thread is in its grid. All in 64 bits: blockIdx.x * blockDim.x overflows 32.

// The pieces of work, as the grid sees them. For a 2-D launch x runs along the result's rows, and
// y down them and on through the batch. For a 1-D launch they are all in one line.
struct Extent {
  int64 x, y;
};

INLINE int64 thread_x() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE int64 thread_y() { return int64(blockIdx.y) * blockDim.y + threadIdx.y; }
INLINE int64 threads_x() { return int64(gridDim.x) * blockDim.x; }
INLINE int64 threads_y() { return int64(gridDim.y) * blockDim.y; }

// For work with no second axis, threads and blocks are numbered along x and then along y.
INLINE int thread_in_block() { return threadIdx.y * blockDim.x + threadIdx.x; }
INLINE int threads_in_block() { return blockDim.x * blockDim.y; }
INLINE int64 block_in_grid() { return int64(blockIdx.y) * gridDim.x + blockIdx.x; }
INLINE int64 blocks_in_grid() { return int64(gridDim.x) * gridDim.y; }
INLINE int64 thread_in_grid() { return block_in_grid() * threads_in_block() + thread_in_block(); }
INLINE int64 threads_in_grid() { return blocks_in_grid() * threads_in_block(); }
