#pragma once

// The part of HIP's host API that the backend calls, under HIP's own names. runtime.cpp implements it on the CPU.
// NOLINTBEGIN

#include <cstddef>

enum hipError_t {
  hipSuccess,
  hipErrorOutOfMemory,
  hipErrorInvalidConfiguration,
  hipErrorNotSupported,
  hipErrorLaunchFailure,
};
enum hipMemcpyKind { hipMemcpyHostToDevice, hipMemcpyDeviceToHost };
enum hipStreamCaptureMode { hipStreamCaptureModeRelaxed };
inline constexpr unsigned hipHostMallocMapped = 1, hipHostMallocPortable = 2;
inline constexpr unsigned hipStreamNonBlocking = 1, hipEventDisableTiming = 1;

using hipStream_t = struct EmulatedStream*;
using hipEvent_t = struct EmulatedEvent*;
using hipGraph_t = struct EmulatedGraph*;
using hipGraphExec_t = hipGraph_t;

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

struct hipDeviceProp_t {
  const char* name;
  const char* gcnArchName;
  int multiProcessorCount, warpSize;
  std::size_t sharedMemPerBlock;
};

hipError_t hipGetDeviceCount(int* count);
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device);
const char* hipGetErrorString(hipError_t error);

hipError_t hipMalloc(void** memory, std::size_t bytes);
hipError_t hipFree(void* memory);
hipError_t hipMemcpyAsync(void* to, const void* from, std::size_t bytes, hipMemcpyKind kind, hipStream_t stream);
hipError_t hipLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, std::size_t shared_bytes,
                           hipStream_t stream);

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags);
hipError_t hipStreamDestroy(hipStream_t stream);
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags);
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode);
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph);
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph, unsigned long long flags);
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream);
hipError_t hipGraphDestroy(hipGraph_t graph);

hipError_t hipEventCreate(hipEvent_t* event);
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream);
hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t start, hipEvent_t stop);
hipError_t hipEventDestroy(hipEvent_t event);

// Work runs as it is queued, so there is nothing to wait for.
inline hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }
inline hipError_t hipEventSynchronize(hipEvent_t) { return hipSuccess; }
inline hipError_t hipGetLastError() { return hipSuccess; }
inline hipError_t hipSetDevice(int) { return hipSuccess; }
inline hipError_t hipHostMalloc(void** memory, std::size_t bytes, unsigned) { return hipMalloc(memory, bytes); }
inline hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) { return hipEventCreate(event); }
inline hipError_t hipGraphExecDestroy(hipGraphExec_t executable) { return hipGraphDestroy(executable); }
inline hipError_t hipOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, std::size_t) {
  *blocks = 2;
  return hipSuccess;
}

// NOLINTEND
