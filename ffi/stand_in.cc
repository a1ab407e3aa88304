// A CPU handler that stands in for the launcher, so that the tests can run partitioned launches on CPU devices.
// Every int32 of a result's item is the sum over operands k of (k + 1) times the sum of the int32 in their item.
#include <numeric>

#include "arguments.h"

namespace jaxdsp {

static ffi::Error Run(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes) {
  const Launch& launch = *reinterpret_cast<const Launch*>(attributes.get<ffi::Span<const int64_t>>("launch")->begin());
  Arguments arguments;
  if (ffi::Error error = ReadArguments(operands, results, launch.batch_rank, arguments); error.failure()) return error;
  auto words = [](const Buffer& buffer) { return buffer.bytes / buffer.items / 4; };
  for (unsigned n = 0; n < arguments.batch.count; ++n) {
    int32_t sum = 0;
    for (size_t k = 0; k < arguments.operands; ++k) {
      const Buffer& operand = arguments.buffers[k];
      const int32_t* item = static_cast<int32_t*>(operand.data) + arguments.batch.item(k, n) * words(operand);
      sum += (k + 1) * std::accumulate(item, item + words(operand), 0);
    }
    const Buffer& result = arguments.buffers.back();
    std::fill_n(static_cast<int32_t*>(result.data) + n * words(result), words(result), sum);
  }
  return ffi::Error::Success();
}

}  // namespace jaxdsp

XLA_FFI_DEFINE_HANDLER_SYMBOL(StandIn, jaxdsp::Run, xla::ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
