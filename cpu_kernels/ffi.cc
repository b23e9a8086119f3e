// The handlers that XLA calls. This is the only file that includes its headers.
//
// Every handler takes `sizes [E]` and `tokens [M]`, and then three buffers for each operand: its
// values, scales and global scales. Its zero points follow, if its element has any. Attributes that
// begin with "0.", "1." and so on describe those. jmoe/backends/cpu/calls.py is the other side.
#include "xla/ffi/api/ffi.h"

#include <exception>
#include <initializer_list>
#include <string>
#include <utility>

#include "grouped_gemms.h"
#include "require.h"

namespace ffi = xla::ffi;

namespace jmoe {
namespace {

template <class Value>
Value checked(ffi::ErrorOr<Value> found) {
  if (found.has_error()) refuse(found.error().message());
  return std::move(found).value();
}

// Reads an attribute that holds one of some names.
template <class Enum>
Enum choice(const ffi::Dictionary& attributes, std::string_view key,
            std::initializer_list<std::pair<std::string_view, Enum>> choices) {
  const auto name = checked(attributes.get<std::string_view>(key));
  for (const auto& [known, value] : choices) {
    if (known == name) return value;
  }
  refuse("there is no kernel for ", key, " '", name, "'");
}

Element element_of(const ffi::Dictionary& attributes, const std::string& prefix = "") {
  return choice<Element>(attributes, prefix + "element",
                         {{"float32", Element::kFloat32},
                          {"bfloat16", Element::kBfloat16},
                          {"float16", Element::kFloat16},
                          {"e4m3", Element::kE4m3},
                          {"e5m2", Element::kE5m2},
                          {"e2m1", Element::kE2m1},
                          {"int4", Element::kInt4},
                          {"int8", Element::kInt8},
                          {"uint4", Element::kUint4},
                          {"uint8", Element::kUint8}});
}

Format format_of(const ffi::Dictionary& attributes, const std::string& prefix) {
  const auto scale = choice<ScaleKind>(attributes, prefix + "scale",
                                       {{"none", ScaleKind::kNone},
                                        {"float32", ScaleKind::kFloat32},
                                        {"ue8m0", ScaleKind::kUe8m0},
                                        {"ue8m0_floor", ScaleKind::kUe8m0Floor},
                                        {"e4m3", ScaleKind::kE4m3}});
  return {element_of(attributes, prefix), scale,
          checked(attributes.get<Index>(prefix + "block_rows")),
          checked(attributes.get<Index>(prefix + "block_columns"))};
}

Array array_of(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  return {buffer.untyped_data(),
          static_cast<Index>(ffi::ByteWidth(buffer.element_type())),
          {shape.begin(), shape.end()}};
}

// One call's arguments, in the types of grouped_gemms.h.
struct Arguments {
  Call call;
  ffi::Dictionary attributes;
  std::vector<Operand> operands;
  std::vector<Array> others;  // The buffers after the operands'.
  std::vector<Array> results;

  bool flag(std::string_view key) const { return checked(attributes.get<bool>(key)); }
  // The operands from `first` on, as weights.
  Weights weights(std::size_t first) const {
    return {std::span(operands).subspan(first), flag("is_transposed"), flag("share_scale")};
  }
};

Call call_of(ffi::ThreadPool pool, const ffi::Dictionary& attributes, Groups groups) {
  const auto schedule = [pool](std::function<void()> task) mutable {
    pool.Schedule(std::move(task));
  };
  // The attribute `precision` is the computation's dtype. bfloat16 would lose some of float16's
  // bits.
  return {chosen_kernels(),
          {std::max<Index>(pool.num_threads(), 1), schedule},
          std::move(groups),
          choice<Precision>(attributes, "precision",
                            {{"float32", Precision::kFloat32},
                             {"float16", Precision::kInt16},
                             {"bfloat16", Precision::kBfloat16}})};
}

Arguments arguments_of(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets results,
                       ffi::Dictionary attributes) {
  std::size_t position = 0;
  const auto next = [&] { return array_of(checked(inputs.get<ffi::AnyBuffer>(position++))); };
  Arguments arguments = {call_of(pool, attributes, Groups{next(), next()}), attributes, {}, {}, {}};
  for (Index i = 0, count = checked(attributes.get<Index>("num_operands")); i < count; ++i) {
    const std::string prefix = std::to_string(i) + ".";
    Operand operand = {next(),
                       next(),
                       next(),
                       format_of(attributes, prefix),
                       checked(attributes.get<Index>(prefix + "columns")),
                       std::nullopt};
    if (has_zero_point(operand.format.element)) operand.zero_points = next();
    if (attributes.contains(prefix + "rounding.element")) {
      operand.rounding = format_of(attributes, prefix + "rounding.");
    }
    arguments.operands.push_back(std::move(operand));
  }
  while (position < inputs.size()) arguments.others.push_back(next());
  for (std::size_t i = 0; i < results.size(); ++i) {
    arguments.results.push_back(array_of(*checked(results.get<ffi::AnyBuffer>(i))));
  }
  return arguments;
}

// The operands are the tokens, and then the weights.
void run_gather_gemm(const Arguments& arguments) {
  const std::span operands = arguments.operands;
  require(!operands.empty(), "gather_gemm needs operands");
  gather_gemm(arguments.call, operands[0], arguments.weights(1), element_of(arguments.attributes),
              arguments.results);
}

// The operands are some rows, and then as many weights. The row weights and the bias follow,
// and then any earlier sums, which must share the result's buffer.
void run_gemm_combine(const Arguments& arguments) {
  require(arguments.others.size() == 3 && arguments.results.size() == 1,
          "gemm_combine needs row weights, a bias, earlier sums and one result");
  const bool adds = arguments.others[2].size() > 0;
  require(!adds || arguments.others[2].data == arguments.results[0].data,
          "the earlier sums must share the result's buffer");
  const std::span operands = arguments.operands;
  const std::size_t pairs = operands.size() / 2;
  gemm_combine(arguments.call, operands.first(pairs), arguments.weights(pairs), arguments.others[0],
               arguments.others[1], arguments.results[0], adds);
}

void run_wgrad(const Arguments& arguments) {
  require(arguments.operands.size() == 2 && arguments.results.size() == 1,
          "wgrad needs two operands and one result");
  wgrad(arguments.call, {arguments.operands[0], arguments.flag("cotangent_by_token")},
        {arguments.operands[1], arguments.flag("activation_by_token")},
        element_of(arguments.attributes), arguments.results[0]);
}

template <void (*kRun)(const Arguments&)>
ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs inputs, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  try {
    kRun(arguments_of(pool, inputs, results, attributes));
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jmoe's cpu backend: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jmoe's cpu backend: ") + error.what());
  }
}

auto binding() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace
}  // namespace jmoe

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(jmoe_gather_gemm, jmoe::handle<jmoe::run_gather_gemm>,
                              jmoe::binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jmoe_gemm_combine, jmoe::handle<jmoe::run_gemm_combine>,
                              jmoe::binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jmoe_wgrad, jmoe::handle<jmoe::run_wgrad>, jmoe::binding());

// The name of one of this CPU's instruction sets, the fastest first, or null after the last.
extern "C" const char* jmoe_instruction_set(std::size_t index) {
  const auto& sets = jmoe::instruction_sets();
  return index < sets.size() ? sets[index].name : nullptr;
}

extern "C" void jmoe_force_instruction_set(std::size_t index) {
  jmoe::force_instruction_set(index);
}
#pragma GCC visibility pop
