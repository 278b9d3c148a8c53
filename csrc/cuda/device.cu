#include "cuda/launch.cuh"

namespace lightsplat::gpu {

std::string device_problem() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  cudaGetLastError();
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

void use_device(int index) { check(cudaSetDevice(index), "choice of device"); }

} // namespace lightsplat::gpu
