// A CUDA device for torch's CPU build, which leaves the CUDA dispatch key empty.
//
// Tensors lie in host memory and are computed by the CPU's kernels. What is CUDA's own here is what CPU tests cannot
// show: tensors on different devices do not mix, memory is counted and runs out, waiting for the device is reported,
// a non-blocking copy to the host arrives late, and each device has its own random generator.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_local_scalar_dense.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

using namespace at;

namespace {

constexpr int kMaxDevices = 4;
thread_local DeviceIndex active_device = 0;
// Set while the CPU stands in for one kernel. Its copies are the simulation's own, and are not the program's.
thread_local bool in_kernel = false;

// ---- Memory -------------------------------------------------------------------------------------------------------

struct Pool {
  std::mutex lock;
  std::map<char*, size_t> blocks;
  long allocated = 0;
  long peak = 0;
  long limit = LONG_MAX;

  void* allocate(size_t bytes) {
    if (bytes == 0) return nullptr;
    std::lock_guard guard(lock);
    TORCH_CHECK_WITH(OutOfMemoryError, allocated + long(bytes) <= limit,
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes.");
    auto* block = static_cast<char*>(aligned_alloc(64, (bytes + 63) / 64 * 64));
    blocks[block] = bytes;
    allocated += bytes;
    peak = std::max(peak, allocated);
    return block;
  }

  void release(void* block) {
    if (!block) return;
    std::lock_guard guard(lock);
    allocated -= blocks.extract(static_cast<char*>(block)).mapped();
    free(block);
  }

  bool holds(const void* address) {
    std::lock_guard guard(lock);
    auto after = blocks.upper_bound((char*)address);
    if (after == blocks.begin()) return false;
    auto [start, bytes] = *std::prev(after);
    return (char*)address < start + bytes;
  }
};

// Never destroyed, since tensors may be freed after this library's statics.
Pool& device_pool = *new Pool;
Pool& pinned_pool = *new Pool;
int used_devices = 0;  // a bit for each device on which a real driver would have opened a context

struct PoolAllocator : Allocator {
  bool pinned;
  explicit PoolAllocator(bool pinned) : pinned(pinned) {}

  DataPtr allocate(size_t bytes) override {
    used_devices |= 1 << active_device;
    if (pinned) {
      void* block = pinned_pool.allocate(bytes);
      return {block, block, [](void* block) { pinned_pool.release(block); }, Device(kCPU)};
    }
    void* block = device_pool.allocate(bytes);
    return {block, block, [](void* block) { device_pool.release(block); }, Device(kCUDA, active_device)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};

PoolAllocator device_allocator(false);
PoolAllocator pinned_allocator(true);
const bool registered = (SetAllocator(kCUDA, &device_allocator), true);

// A CPU tensor over the same memory.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  auto keep_alive = [tensor](void*) {};
  return from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), keep_alive, tensor.options().device(kCPU));
}

// gloo hands such tensors back, so where the memory lies counts too.
bool is_on_device(const Tensor& tensor) { return tensor.is_cuda() || device_pool.holds(tensor.data_ptr()); }

void resize_storage(const Storage& storage, size_t bytes) {
  DeviceGuard guard(storage.device());
  auto block = device_allocator.allocate(bytes);
  if (storage.data() && bytes) memcpy(block.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(block));
  storage.set_nbytes(bytes);
}

// ---- Waiting for the device ---------------------------------------------------------------------------------------

// A non-blocking copy to the host holds garbage until an event or a sync has shown that it is complete.
struct Transfer {
  Tensor target;
  Tensor values;
};
std::mutex transfer_lock;
std::deque<Transfer>& transfers = *new std::deque<Transfer>;
long delivered = 0;
int sync_debug_mode = 0;

void deliver(long count) {
  std::lock_guard guard(transfer_lock);
  for (; delivered < count && !transfers.empty(); delivered++) {
    auto& [target, values] = transfers.front();
    memcpy(target.data_ptr(), values.data_ptr(), values.nbytes());
    transfers.pop_front();
  }
}

void deliver_later(const Tensor& target) {
  Tensor alias = from_blob(target.data_ptr(), {long(target.nbytes())}, [keep = target.storage()](void*) {}, kByte);
  std::lock_guard guard(transfer_lock);
  transfers.push_back({alias, alias.clone()});
  memset(target.data_ptr(), 0xFF, target.nbytes());
}

// The words are CUDA's own, so a test reads them alike from `torch.cuda.set_sync_debug_mode` on any device.
void wait_for_device() {
  if (in_kernel) return;
  deliver(LONG_MAX);
  TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
}

// ---- The device's own kernels -------------------------------------------------------------------------------------

Tensor empty_cuda(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
                  std::optional<Device> device, std::optional<bool>, std::optional<MemoryFormat> format) {
  DeviceGuard guard(*device);
  DispatchKeySet key(DispatchKey::CUDA);
  return at::detail::empty_generic(size, &device_allocator, key, dtype_or_default(dtype), format);
}

Tensor empty_strided_cuda(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
                          std::optional<Device> device, std::optional<bool>) {
  DeviceGuard guard(*device);
  DispatchKeySet key(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &device_allocator, key, dtype_or_default(dtype));
}

Tensor& copy_cuda(Tensor& to, const Tensor& from, bool non_blocking) {
  bool crosses = to.numel() && is_on_device(to) != is_on_device(from);
  bool to_host = crosses && !is_on_device(to);
  if (crosses && (!non_blocking || (to_host && !pinned_pool.holds(to.data_ptr())))) {
    wait_for_device();
    non_blocking = false;
  }
  on_host(to).copy_(on_host(from));
  if (to_host && non_blocking && to.is_non_overlapping_and_dense()) deliver_later(to);
  return to;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  Tensor target = to;
  return copy_cuda(target, from, non_blocking);
}

Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, to.resize_(from.sizes()), false);
}

const Tensor& resize_cuda(const Tensor& tensor, IntArrayRef size, std::optional<MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t bytes = (tensor.numel() + tensor.storage_offset()) * tensor.itemsize();
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  if (stride.size() == size.size()) {
    impl->set_sizes_and_strides(size, stride, offset);
  } else {
    impl->set_sizes_contiguous(size);
    impl->set_storage_offset(offset);
  }
  return tensor;
}

Scalar item(const Tensor& tensor) {
  wait_for_device();
  return _local_scalar_dense(on_host(tensor));
}

// ---- All other kernels: the CPU's, under CUDA's rules -------------------------------------------------------------

// The host must know the size of their result, or the result itself.
const std::set<std::string> kSyncing = {"aten::nonzero",  "aten::masked_select", "aten::equal",
                                        "aten::_unique2", "aten::unique_dim",    "aten::unique_consecutive",
                                        "aten::bincount", "aten::repeat_interleave"};
const std::set<std::string> kIndexing = {"aten::index", "aten::_index_put_impl_"};
// From the list in the documentation of `torch.use_deterministic_algorithms`.
const std::set<std::string> kNondeterministic = {
    "aten::nll_loss2d_forward",       "aten::_adaptive_avg_pool2d_backward", "aten::adaptive_max_pool2d_backward",
    "aten::avg_pool3d_backward",      "aten::grid_sampler_2d_backward",      "aten::_ctc_loss_backward",
    "aten::reflection_pad1d_backward", "aten::upsample_bicubic2d_backward",   "aten::histc"};

Generator generators[kMaxDevices];  // those of `torch.cuda.default_generators`

// Returns the device of the arguments.
DeviceIndex check_devices(const std::string& name, ArrayRef<IValue> arguments) {
  std::optional<DeviceIndex> device;
  auto check = [&](const IValue& value, bool is_index) {
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const Tensor& tensor = value.toTensor();
    if (tensor.is_cuda()) {
      TORCH_CHECK(device.value_or(tensor.get_device()) == tensor.get_device(),
                  "Expected all tensors to be on the same device, but found two GPUs in ", name);
      device = tensor.get_device();
      if (is_index && tensor.scalar_type() == kBool) wait_for_device();
    } else if (tensor.dim() && !is_on_device(tensor)) {
      TORCH_CHECK(is_index, "Expected all tensors to be on the same device, but found cuda and cpu in ", name);
      wait_for_device();
    }
  };
  for (const auto& argument : arguments) {
    check(argument, false);
    if (!argument.isList()) continue;
    for (const auto& member : argument.toListRef()) check(member, kIndexing.count(name));
  }
  return device.value_or(active_device);
}

// Lends the CPU's kernels a device's random state.
struct DeviceRandomness {
  Generator host = at::detail::getDefaultCPUGenerator();
  Generator device;
  Tensor host_state = host.get_state();

  explicit DeviceRandomness(DeviceIndex index) : device(generators[index]) { host.set_state(device.get_state()); }
  ~DeviceRandomness() {
    device.set_state(host.get_state());
    host.set_state(host_state);
  }
};

struct InKernel {
  bool before = std::exchange(in_kernel, true);
  ~InKernel() { in_kernel = before; }
};

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  DeviceIndex device = check_devices(name, arguments);
  if (kSyncing.count(name)) wait_for_device();
  bool unreduced_loss = name == "aten::nll_loss2d_forward" && arguments[3].toInt() == 0;
  if (kNondeterministic.count(name) && !unreduced_loss) globalContext().alertNotDeterministic(name);

  std::optional<DeviceRandomness> randomness;
  if (op.hasTag(Tag::nondeterministic_seeded)) randomness.emplace(device);
  InKernel kernel;
  native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

// ---- Collectives: gloo's, with NCCL's way of timing out -----------------------------------------------------------

// These do not keep the memory alive. gloo's thread lets go of a tensor late, which would make the peak depend on timing.
IValue all_on_host(const IValue& value) {
  if (value.isTensor() && value.toTensor().is_cuda()) {
    const Tensor& tensor = value.toTensor();
    return from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(kCPU));
  }
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); i++) list.set(i, all_on_host(list.get(i)));
  return list;
}

void run_collective(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const torch::jit::Stack arguments = *stack;  // which do, until the work is done
  for (size_t i = stack->size() - op.schema().arguments().size(); i < stack->size(); i++) {
    (*stack)[i] = all_on_host((*stack)[i]);
  }
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  try {
    stack->back().toCustomClass<c10d::Work>()->wait();
  } catch (const std::exception& error) {
    if (!strstr(error.what(), "Timed out")) throw;
    fprintf(stderr, "[Rank %s] Watchdog caught collective operation timeout: WorkNCCL(OpType=%s)\n", getenv("RANK"),
            op.schema().name().c_str());
    abort();
  }
}

// ---- What torch asks of a device ----------------------------------------------------------------------------------

// There is one stream, whose work is always done.
struct Guard : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kMaxDevices; }
  Device getDevice() const override { return Device(kCUDA, active_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) active_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
};

struct NoTimer : c10d::Timer {
  explicit NoTimer(Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace c10d {
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer);
}

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  DeviceIndex deviceCount() const override { return kMaxDevices; }
  DeviceIndex getCurrentDevice() const override { return active_device; }
  bool hasPrimaryContext(DeviceIndex index) const override { return used_devices >> index & 1; }
  bool isPinnedPtr(const void* address) const override { return pinned_pool.holds(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return generators[index < 0 ? active_device : index];
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", empty_cuda);
  m.impl("empty_strided", empty_strided_cuda);
  m.impl("copy_", copy_cuda);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("resize_", resize_cuda);
  m.impl("_local_scalar_dense", item);
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("unfold", native::unfold);
  m.impl("_reshape_alias", native::_reshape_alias);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Tensor", native::set_tensor_);
  m.impl("set_.source_Storage", [](Tensor& tensor, Storage storage) -> Tensor& { return native::set_(tensor, storage); });
  m.impl("record_stream", [](Tensor&, Stream) {});
  // torch would pick a slow kernel for a GPU without cuDNN.
  for (auto name : {"convolution", "convolution_backward"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

TORCH_LIBRARY_IMPL(c10d, CUDA, m) {
  for (auto name : {"allreduce_", "broadcast_", "allgather_", "_allgather_base_", "_reduce_scatter_base_", "barrier",
                    "allgather_into_tensor_coalesced_"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_collective>());
  }
}

// For cuda_api.py, through ctypes.
extern "C" {
long get_device() { return active_device; }
void set_device(long index) { active_device = index; }
long device_bits() { return used_devices; }
long allocated_bytes() { return device_pool.allocated; }
long peak_bytes() { return device_pool.peak; }
long pinned_bytes() { return pinned_pool.allocated; }
void reset_peak() { device_pool.peak = device_pool.allocated; }
void limit_memory(long bytes) { device_pool.limit = bytes; }
void set_sync_debug_mode(long mode) { sync_debug_mode = mode; }
void deliver_transfers(long count) { deliver(count); }
long count_delivered() { return delivered; }
long count_transfers() {
  std::lock_guard guard(transfer_lock);
  return delivered + transfers.size();
}
void set_generator(long index, GeneratorImpl* generator) {
  generators[index] = Generator(c10::intrusive_ptr<GeneratorImpl>::reclaim_copy(generator));
}
void resize_device_storage(StorageImpl* storage, long bytes) {
  resize_storage(Storage(c10::intrusive_ptr<StorageImpl>::reclaim_copy(storage)), bytes);
}
}
