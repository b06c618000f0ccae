// NVIDIA's management library, as far as torch and the kit use it. Built as libnvidia-ml.so.1, it is what both of
// them load, unchanged.
//
// The file that SIMULATED_GPUS names has a line per GPU: its UUID, its name, its load in percent, the bytes in use,
// and the id of a process that uses it, or 0. It is read at each call, so a test can make a GPU busy.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

namespace {

enum Result { kSuccess = 0, kInvalidArgument = 2, kInsufficientSize = 7, kDriverNotLoaded = 9 };
constexpr uint64_t kTotalBytes = 16'000'000'000;

struct Gpu {
  std::string uuid;
  std::string name;
  unsigned load;
  uint64_t used;
  unsigned pid;
};

std::vector<Gpu> read_gpus() {
  const char* path = getenv("SIMULATED_GPUS");
  std::ifstream file(path ? path : "");
  std::vector<Gpu> gpus;
  for (Gpu gpu; file >> gpu.uuid >> gpu.name >> gpu.load >> gpu.used >> gpu.pid;) gpus.push_back(gpu);
  return gpus;
}

using Handle = uintptr_t;  // the GPU's index, plus 1

Gpu gpu_of(Handle handle) { return read_gpus().at(handle - 1); }

Result write_text(const std::string& text, char* buffer, unsigned size) {
  snprintf(buffer, size, "%s", text.c_str());
  return kSuccess;
}

struct Memory {
  uint64_t total, free, used;
};

struct Utilization {
  unsigned gpu, memory;
};

struct Process {
  unsigned pid;
  uint64_t used;
  unsigned gpu_instance, compute_instance;
};

}  // namespace

extern "C" {

Result nvmlInit() { return getenv("SIMULATED_GPUS") ? kSuccess : kDriverNotLoaded; }
Result nvmlInitWithFlags(unsigned) { return nvmlInit(); }
Result nvmlShutdown() { return kSuccess; }
Result nvmlSystemGetDriverVersion(char* buffer, unsigned size) { return write_text("simulated", buffer, size); }

Result nvmlDeviceGetCount_v2(unsigned* count) {
  *count = read_gpus().size();
  return kSuccess;
}

Result nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* handle) {
  *handle = index + 1;
  return index < read_gpus().size() ? kSuccess : kInvalidArgument;
}

Result nvmlDeviceGetUUID(Handle gpu, char* buffer, unsigned size) { return write_text(gpu_of(gpu).uuid, buffer, size); }
Result nvmlDeviceGetName(Handle gpu, char* buffer, unsigned size) { return write_text(gpu_of(gpu).name, buffer, size); }

Result nvmlDeviceGetMemoryInfo(Handle gpu, Memory* memory) {
  uint64_t used = gpu_of(gpu).used;
  *memory = {kTotalBytes, kTotalBytes - used, used};
  return kSuccess;
}

Result nvmlDeviceGetUtilizationRates(Handle gpu, Utilization* rates) {
  *rates = {gpu_of(gpu).load, 0};
  return kSuccess;
}

Result nvmlDeviceGetComputeRunningProcesses_v3(Handle handle, unsigned* count, Process* processes) {
  Gpu gpu = gpu_of(handle);
  unsigned room = *count;
  *count = gpu.pid != 0;
  if (room < *count) return kInsufficientSize;
  if (gpu.pid) processes[0] = {gpu.pid, gpu.used, 0, 0};
  return kSuccess;
}
}
