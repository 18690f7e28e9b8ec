// The Python extension: the handlers, their scratch sizes, and facts about the build.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/cpu/simd.h"
#include "ffi/bindings.h"
#include "ffi/constants.h"
#include "ffi/handler.h"
#include "ffi/jit.h"
#include "ffi/tracing.h"

namespace jaxops {
namespace {

namespace nb = nanobind;

// For each array, its dtype's kind, its item size and its shape, or None for an absent operand.
using ArraySpecs = std::vector<std::optional<std::tuple<char, int, std::vector<int64_t>>>>;

Call DescribeCall(const ArraySpecs& operands, const ArraySpecs& results, const nb::dict& attrs) {
  Call call;
  const auto attribute = [&attrs](std::string_view name) -> nb::object {
    return attrs[nb::str(name.data(), name.size())];
  };
  call.has = [&attrs](std::string_view name) {
    return attrs.contains(nb::str(name.data(), name.size()));
  };
  call.integer = [=](std::string_view name) { return nb::cast<int64_t>(attribute(name)); };
  call.real = [=](std::string_view name) { return nb::cast<double>(attribute(name)); };
  const auto views = [rank = call.integer("batch_rank")](const ArraySpecs& specs) {
    std::vector<Array> arrays(specs.size());
    for (size_t i = 0; i < arrays.size(); ++i) {
      if (!specs[i]) continue;
      const auto& [kind, bytes, shape] = *specs[i];
      arrays[i] = MakeArray(nullptr, {static_cast<Kind>(kind), bytes}, shape, rank);
    }
    return arrays;
  };
  call.operands = views(operands);
  call.results = views(results);
  return call;
}

template <class Binding, class Device>
nb::tuple Target(XLA_FFI_Handler* handler) {
  const auto scratch_bytes = [](const ArraySpecs& operands, const ArraySpecs& results,
                                nb::dict attrs) {
    const Call call = DescribeCall(operands, results, attrs);
    const int64_t bytes = HasOutput(call) ? Binding::Bind(call).ScratchBytes(Device{}) : 0;
    return RoundUp(bytes, Arena::kAlignment);
  };
  return nb::make_tuple(nb::capsule(reinterpret_cast<void*>(handler)),
                        nb::cpp_function(scratch_bytes));
}

template <class Binding>
void AddTargets(nb::dict& targets, Binding) {
  targets[nb::make_tuple(Binding::kName, "cpu")] = Target<Binding, Cpu>(CpuHandler<Binding>);
#ifdef JAXOPS_CUDA_VERSION
  targets[nb::make_tuple(Binding::kName, "cuda")] = Target<Binding, Gpu>(GpuHandler<Binding>);
#endif
}

void AddCancellationToken(nb::module_& module) {
  nb::class_<CancellationToken>(module, "CancellationToken")
      .def_static("with_id", &CancellationToken::WithId, nb::rv_policy::reference)
      .def("reset", &CancellationToken::Reset)
      .def("cancel", &CancellationToken::Cancel)
      .def_prop_ro("op", &CancellationToken::op)
      .def_prop_ro("fraction", &CancellationToken::fraction);
}

}  // namespace

NB_MODULE(_jaxops_core, module) {
  module.def("targets", [] {
    nb::dict targets;
    std::apply([&](auto... bindings) { (AddTargets(targets, bindings), ...); }, Bindings{});
    return targets;
  });
  module.def("instruction_set", [] { return ActiveInstructionSet().name; });
  AddJit(module), AddTracing(module), AddCancellationToken(module);
  hdbscan::AddExtractClusters(module);
  module.attr("constants") = Constants();
  module.attr("full_version") = kFullVersion;
  module.attr("version") = JAXOPS_VERSION;
  module.attr("jaxlib_version") = JAXOPS_JAXLIB_VERSION;
#ifdef JAXOPS_CUDA_VERSION
  module.attr("cuda_version") = JAXOPS_CUDA_VERSION;
  module.attr("cuda_architectures") = JAXOPS_CUDA_ARCHITECTURES;
#else
  module.attr("cuda_version") = nb::none();
  module.attr("cuda_architectures") = "";
#endif
}

}  // namespace jaxops
