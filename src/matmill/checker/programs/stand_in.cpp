// Stands in for the CUDA libraries. Each call goes to process.py, which reads and writes this
// process's memory by orders until it has an answer.
#include <cuda_runtime_api.h>
#include <execinfo.h>
#include <fcntl.h>
#include <pthread.h>
#include <sanitizer/asan_interface.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace {

struct Request {
  char name[64];
  uint64_t arguments[24], stack;
  void* frames[8];
};

enum Action : uint64_t { RETURN, READ, WRITE, MEASURE, MAP, PROTECT, ALLOCATE };
struct Order {
  Action action;
  char* address;
  uint64_t size, value;
};

int channel;
pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

// By the system call itself, which the sanitizer does not watch.
void transfer(long call, void* start, uint64_t size) {
  for (char* at = static_cast<char*>(start); size;) {
    const long done = syscall(call, channel, at, size);
    if (done <= 0) abort();
    at += done, size -= done;
  }
}

// How many of these bytes the program may touch.
uint64_t measure(char* address, uint64_t size) {
  const uint64_t offset = uint64_t(address) % getpagesize();
  if (msync(address - offset, offset + 1, MS_ASYNC)) return 0;
  const char* bad = static_cast<char*>(__asan_region_is_poisoned(address, size));
  return bad ? bad - address : msync(address - offset, offset + size, MS_ASYNC) ? 0 : size;
}

// Memory that both sides see is a file, named for its address.
uint64_t map(char* address, uint64_t size) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%lx", getenv("MATMILL_FOLDER"), uint64_t(address));
  const int file = open(path, O_RDWR);
  void* mapped = mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
  close(file);
  return mapped == address;
}

void start() {
  channel = atoi(getenv("MATMILL_CHANNEL"));
  setvbuf(stdout, nullptr, _IONBF, 0);
  signal(SIGXCPU, [](int) { fputs("\n", stderr), __sanitizer_print_stack_trace(), _exit(128 + SIGXCPU); });
}

}  // namespace

// Every argument of these libraries is an integer, a pointer, or a dim3 in two registers.
uint64_t matmill_forward(const char* name, const uint64_t (&arguments)[24]) {
  pthread_mutex_lock(&turn);
  if (!channel) start();
  Request request = {};
  strncpy(request.name, name, sizeof request.name - 1);
  memcpy(request.arguments, arguments, sizeof arguments);
  request.stack = getpid() == syscall(SYS_gettid) ? uint64_t(&request) : 0;
  backtrace(request.frames, 8);
  transfer(SYS_write, &request, sizeof request);
  Order order;
  while (transfer(SYS_read, &order, sizeof order), order.action != RETURN) {
    uint64_t answer = 0;
    if (order.action == READ) transfer(SYS_write, order.address, order.size);
    if (order.action == WRITE) transfer(SYS_read, order.address, order.size);
    if (order.action == MEASURE) answer = measure(order.address, order.size);
    if (order.action == MAP) answer = map(order.address, order.size);
    if (order.action == PROTECT) mprotect(order.address, order.size, order.value);
    if (order.action == ALLOCATE) answer = uint64_t(calloc(order.size, 1));
    transfer(SYS_write, &answer, sizeof answer);
  }
  pthread_mutex_unlock(&turn);
  return order.value;
}

// This one's struct changes from release to release, so the header must lay it out.
extern "C" cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  const auto of = [&](cudaDeviceAttr attribute) {
    int value = 0;
    matmill_forward("cudaDeviceGetAttribute", {uint64_t(&value), attribute, uint64_t(device)});
    return value;
  };
  *p = {};
  strcpy(p->name, "matmill's emulator");
  p->major = of(cudaDevAttrComputeCapabilityMajor), p->minor = of(cudaDevAttrComputeCapabilityMinor);
  p->multiProcessorCount = of(cudaDevAttrMultiProcessorCount), p->warpSize = of(cudaDevAttrWarpSize);
  p->maxThreadsPerBlock = of(cudaDevAttrMaxThreadsPerBlock);
  p->maxThreadsPerMultiProcessor = of(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->sharedMemPerBlock = of(cudaDevAttrMaxSharedMemoryPerBlock);
  p->sharedMemPerBlockOptin = of(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p->sharedMemPerMultiprocessor = of(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p->regsPerBlock = p->regsPerMultiprocessor = of(cudaDevAttrMaxRegistersPerBlock);
  p->totalConstMem = of(cudaDevAttrTotalConstantMemory), p->l2CacheSize = of(cudaDevAttrL2CacheSize);
  p->managedMemory = p->canMapHostMemory = p->unifiedAddressing = p->concurrentKernels = 1;
  for (int axis = 0; axis < 3; ++axis) {
    p->maxThreadsDim[axis] = of(cudaDeviceAttr(cudaDevAttrMaxBlockDimX + axis));
    p->maxGridSize[axis] = of(cudaDeviceAttr(cudaDevAttrMaxGridDimX + axis));
  }
  size_t free;
  return cudaError_t(matmill_forward("cudaMemGetInfo", {uint64_t(&free), uint64_t(&p->totalGlobalMem)}));
}

// Arguments that a caller has not passed are read all the same, and never used.
#define EIGHT(T, x) T x##0, T x##1, T x##2, T x##3, T x##4, T x##5, T x##6, T x##7
#define FORWARD(name)                                                                          \
  extern "C" uint64_t forward_##name(EIGHT(uint64_t, a), EIGHT(uint64_t, b), EIGHT(uint64_t, c)) \
      __asm__(#name);                                                                          \
  uint64_t forward_##name(EIGHT(uint64_t, a), EIGHT(uint64_t, b), EIGHT(uint64_t, c)) {        \
    return matmill_forward(#name, {EIGHT(, a), EIGHT(, b), EIGHT(, c)});                       \
  }
#include "forwarded.h"
