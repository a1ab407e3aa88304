// The XLA FFI handler that launches the cubin carried in a call's attributes. _launch.py says why it has two names.
// The kernel's parameters are every operand, every result, the Batch, and one tensor map for each View.
// It builds with jaxlib's headers alone: the driver is opened at run time.
#define Py_LIMITED_API 0x030C0000
#include <Python.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "arguments.h"

struct CUstream_st;

namespace jaxdsp {
namespace {

void* DriverSymbol(const char* name) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  return library ? dlsym(library, name) : nullptr;
}

template <typename... Args>
ffi::Error CallDriver(const char* name, void* function, Args... args) {
  if (!function) return ffi::Error::Internal(std::string("jaxdsp: the NVIDIA driver is missing or lacks ") + name);
  const int code = reinterpret_cast<int (*)(Args...)>(function)(args...);
  if (code == 0) return ffi::Error::Success();
  const char* text = nullptr;
  reinterpret_cast<int (*)(int, const char**)>(DriverSymbol("cuGetErrorString"))(code, &text);
  return ffi::Error::Internal(std::string("jaxdsp: ") + name + " failed: " + (text ? text : std::to_string(code)));
}

#define TRY(call) \
  if (ffi::Error error = (call); error.failure()) return error

#define DRIVER(name, ...)                          \
  do {                                             \
    static void* function = DriverSymbol(#name);   \
    TRY(CallDriver(#name, function, __VA_ARGS__)); \
  } while (false)

struct Module {
  std::string image;  // The driver loads lazily, so the image outlives the executable that brought it.
  void* kernel = nullptr;
  std::map<int, int64_t> shared_bytes;  // What each device has been told to allow.
};

ffi::Error LoadKernel(std::string_view key, std::string_view image, std::string_view name, int ordinal,
                      int64_t shared_bytes, void*& kernel) {
  static std::mutex mutex;
  static auto& modules = *new std::map<std::string, Module, std::less<>>;
  std::lock_guard lock(mutex);
  auto found = modules.find(key);
  if (found == modules.end()) found = modules.emplace(key, Module{std::string(image)}).first;
  Module& module = found->second;
  if (!module.kernel) {
    void* library;
    DRIVER(cuLibraryLoadData, &library, module.image.data(), nullptr, nullptr, 0u, nullptr, nullptr, 0u);
    DRIVER(cuLibraryGetKernel, &module.kernel, library, std::string(name).c_str());
  }
  if (module.shared_bytes[ordinal] < shared_bytes) {
    constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
    int device;
    DRIVER(cuDeviceGet, &device, ordinal);
    DRIVER(cuKernelSetAttribute, MAX_DYNAMIC_SHARED_SIZE_BYTES, int(shared_bytes), module.kernel, device);
    module.shared_bytes[ordinal] = shared_bytes;
  }
  kernel = module.kernel;
  return ffi::Error::Success();
}

struct alignas(64) TensorMap {
  char bytes[128];
};

// The map has the view's axes and, outermost, the buffer's items.
ffi::Error Encode(const View& view, const Buffer& buffer, TensorMap& map) {
  uint64_t shape[5], stride[5];
  uint32_t box[5], step[5];
  for (int i = 0; i < view.rank; ++i)
    shape[i] = view.shape[i], stride[i] = view.stride_bytes[i], box[i] = view.box[i], step[i] = view.step[i];
  shape[view.rank] = buffer.items, box[view.rank] = step[view.rank] = 1;
  stride[view.rank] = (buffer.bytes / buffer.items + 15) / 16 * 16;  // Rounding matters for a lone item only.
  const int unsigned_type = view.element_bytes == 8 ? 4 : view.element_bytes / 2;
  const int swizzle = view.swizzle_bytes == 128 ? 3 : view.swizzle_bytes / 32;
  constexpr int NO_INTERLEAVE = 0, L2_PROMOTION_256B = 3, FILL_WITH_ZEROS = 0;
  DRIVER(cuTensorMapEncodeTiled, &map, unsigned_type, uint32_t(view.rank + 1), buffer.data, +shape, stride + 1, +box,
         +step, NO_INTERLEAVE, swizzle, L2_PROMOTION_256B, FILL_WITH_ZEROS);
  return ffi::Error::Success();
}

ffi::Error Run(CUstream_st* stream, int32_t ordinal, ffi::ScratchAllocator scratch, ffi::RemainingArgs operands,
               ffi::RemainingRets results, std::string_view image, std::string_view key, std::string_view name,
               ffi::Span<const int64_t> launch_words, ffi::Span<const int64_t> view_words) {
  const Launch& launch = *reinterpret_cast<const Launch*>(launch_words.begin());
  const View* views = reinterpret_cast<const View*>(view_words.begin());
  Arguments arguments;
  TRY(ReadArguments(operands, results, launch.batch_rank, arguments));
  const uint64_t grid = launch.Grid(arguments.batch);
  if (grid == 0) return ffi::Error::Success();
  if (grid > std::numeric_limits<int32_t>::max())
    return ffi::Error::InvalidArgument("jaxdsp: the call needs more than 2^31 - 1 thread blocks");

  void* kernel;
  TRY(LoadKernel(key, image, name, ordinal, launch.shared_bytes, kernel));

  const std::vector<Buffer> given = arguments.buffers;
  std::vector<void*> parameters;
  for (Buffer& buffer : arguments.buffers) {
    const bool is_operand = parameters.size() < arguments.operands;
    if (reinterpret_cast<uintptr_t>(buffer.data) % 16) {
      const std::optional<void*> copy = scratch.Allocate(buffer.bytes, 16);
      if (!copy) return {ffi::ErrorCode::kResourceExhausted, "jaxdsp: no memory to copy a slice at an odd address"};
      if (is_operand) DRIVER(cuMemcpyDtoDAsync_v2, *copy, buffer.data, size_t(buffer.bytes), stream);
      buffer.data = *copy;
    }
    if (launch.fill >= 0 && !is_operand)
      DRIVER(cuMemsetD8Async, buffer.data, static_cast<unsigned char>(launch.fill), size_t(buffer.bytes), stream);
    parameters.push_back(&buffer.data);
  }
  parameters.push_back(&arguments.batch);
  std::vector<TensorMap> maps(view_words.size() * sizeof(int64_t) / sizeof(View));
  for (size_t i = 0; i < maps.size(); ++i) {
    TRY(Encode(views[i], arguments.buffers[views[i].buffer], maps[i]));
    parameters.push_back(&maps[i]);
  }
  DRIVER(cuLaunchKernel, kernel, unsigned(grid), 1u, 1u, unsigned(launch.threads), 1u, 1u,
         unsigned(launch.shared_bytes), stream, parameters.data(), nullptr);
  for (size_t i = arguments.operands; i < given.size(); ++i)
    if (void* copy = arguments.buffers[i].data; copy != given[i].data)
      DRIVER(cuMemcpyDtoDAsync_v2, given[i].data, copy, size_t(given[i].bytes), stream);
  return ffi::Error::Success();
}

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<CUstream_st*>>()
      .Ctx<ffi::DeviceOrdinal>()
      .Ctx<ffi::ScratchAllocator>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<std::string_view>("image")
      .Attr<std::string_view>("key")
      .Attr<std::string_view>("name")
      .Attr<ffi::Span<const int64_t>>("launch")
      .Attr<ffi::Span<const int64_t>>("maps");
}

XLA_FFI_DEFINE_HANDLER(kLaunch, Run, Binding(), {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kLaunchSlices, Run, Binding());

PyObject* Handlers(PyObject*, PyObject*) {
  auto capsule = [](auto handler) { return PyCapsule_New(reinterpret_cast<void*>(handler), nullptr, nullptr); };
  return Py_BuildValue("NN", capsule(kLaunch), capsule(kLaunchSlices));
}

PyMethodDef methods[] = {{"handlers", Handlers, METH_NOARGS, "The FFI handlers, as capsules."}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_launcher", nullptr, 0, methods};

}  // namespace
}  // namespace jaxdsp

PyMODINIT_FUNC PyInit__launcher() { return PyModuleDef_Init(&jaxdsp::definition); }
