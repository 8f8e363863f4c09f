// The C++ side of launch.py: launches tilepipe's stencil kernel on a square float32 image of zeros.
// Usage: launch_host SIDE BEFORE SHARED_BYTES LAUNCHES. Prints the seconds for each launch, timed with events.
#include <cstdio>
#include <cstdlib>

#include "stencil.cu"

static void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorString(status));
  std::exit(1);
}

int main(int count, char** arguments) {
  if (count != 5) return 2;
  const i64 side = std::atoll(arguments[1]), before = std::atoll(arguments[2]), row = side * 4, size = side * row;
  const int shared = std::atoi(arguments[3]), launches = std::atoi(arguments[4]);
  char *image, *out;
  check(cudaMalloc(&image, size));
  check(cudaMalloc(&out, size));
  check(cudaMemset(image, 0, size));
  const Array source{image, {size, size, row}}, result{out, {size, size, row}};
  const Job job{{1, 1, side, side}, {1, side, side}, {0, -before, -before}, REFLECT, 0, nullptr, {source, source, result}};
  const u32 blocks = u32((side + TY - 1) / TY * ((side + TX - 1) / TX));
  check(cudaFuncSetAttribute(stencil, cudaFuncAttributeMaxDynamicSharedMemorySize, shared));

  cudaEvent_t start, stop;
  check(cudaEventCreate(&start));
  check(cudaEventCreate(&stop));
  float least = INFINITY, milliseconds;
  for (int round = 0; round < 5; round++) {
    check(cudaEventRecord(start));
    for (int launch = 0; launch < launches; launch++) stencil<<<blocks, THREADS, shared>>>(job);
    check(cudaGetLastError());
    check(cudaEventRecord(stop));
    check(cudaEventSynchronize(stop));
    check(cudaEventElapsedTime(&milliseconds, start, stop));
    least = fminf(least, milliseconds);
  }
  std::printf("%g\n", least / 1e3 / launches);
}
