// The MoE layer of llama.cpp, on ggml's CPU backend, as a peer process for layer.py.
//
//   ggml_peer FOLDER HIDDEN WIDTH EXPERTS K COPIES TYPE THREADS
//
// peers.py describes the files in the folder, the requests and the answers.

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-cpu.h>
#include <ggml.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

namespace {

using Context = std::unique_ptr<ggml_context, decltype(&ggml_free)>;

struct Sizes {
  int hidden, width, experts, k;
};

struct Weights {
  ggml_tensor *router, *gate, *up, *down;
};

struct Graph {
  Context context;
  ggml_cgraph* nodes;
  ggml_tensor *x, *y;
};

void Require(bool condition, const std::string& complaint) {
  if (condition) return;
  std::cerr << "ggml_peer: " << complaint << '\n';
  std::exit(1);
}

// The file must hold a whole number of arrays of `unit` floats.
std::vector<float> ReadFloats(const std::string& path, size_t unit) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const std::streamoff bytes = file.tellg();
  Require(bytes > 0 && bytes % (unit * sizeof(float)) == 0, path + " is missing or has a bad size");
  std::vector<float> floats(bytes / sizeof(float));
  file.seekg(0).read(reinterpret_cast<char*>(floats.data()), bytes);
  return floats;
}

ggml_type TypeNamed(const std::string& name) {
  for (ggml_type type : {GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_MXFP4, GGML_TYPE_Q4_0}) {
    if (name == ggml_type_name(type)) return type;
  }
  Require(false, "the type must be bf16, q8_0, mxfp4 or q4_0, not " + name);
  return GGML_TYPE_COUNT;
}

// For the descriptions of tensors and of one graph. Their data lies elsewhere.
Context NewContext() {
  const size_t bytes = GGML_DEFAULT_GRAPH_SIZE * ggml_tensor_overhead() + ggml_graph_overhead();
  return {ggml_init({bytes, /*mem_buffer=*/nullptr, /*no_alloc=*/true}), ggml_free};
}

// Gives a tensor memory for good. Like llama.cpp, it prefers a kind of buffer that repacks the
// weights for a faster kernel. Such a buffer sets `extra` if it has a kernel for the tensor.
void Allocate(ggml_tensor* tensor) {
  ggml_backend_reg_t cpu = ggml_backend_cpu_reg();
  const auto repacking_kinds = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml_backend_reg_get_proc_address(cpu, "ggml_backend_dev_get_extra_bufts"));
  const auto place = [tensor](ggml_backend_buffer_type_t kind) {
    const size_t bytes = ggml_backend_buft_get_alloc_size(kind, tensor);
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(kind, bytes);
    Require(buffer != nullptr, "out of memory");
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_backend_tensor_alloc(buffer, tensor, ggml_backend_buffer_get_base(buffer));
  };
  for (auto* kind = repacking_kinds(ggml_backend_reg_dev_get(cpu, 0)); *kind != nullptr; ++kind) {
    if (std::strcmp(ggml_backend_buft_name(*kind), "CPU_REPACK") != 0) continue;
    place(*kind);
    if (tensor->extra != nullptr) return;
    ggml_backend_buffer_free(tensor->buffer);
    tensor->buffer = nullptr;
    tensor->data = nullptr;
  }
  place(ggml_backend_cpu_buffer_type());
}

// Returns copies of a stack `[count, rows, columns]`, in which the file's matrices repeat.
std::vector<ggml_tensor*> LoadStacks(ggml_context* context, const std::string& path, ggml_type type,
                                     int count, int rows, int columns, int copies) {
  const std::vector<float> floats = ReadFloats(path, size_t{1} * rows * columns);
  const int64_t all_rows = floats.size() / columns;
  std::vector<char> codes(all_rows * ggml_row_size(type, columns));
  ggml_quantize_chunk(type, floats.data(), codes.data(), 0, all_rows, columns, nullptr);

  std::vector<char> stack(ggml_row_size(type, columns) * rows * count);
  for (size_t at = 0; at < stack.size(); at += codes.size()) {
    std::copy_n(codes.begin(), std::min(codes.size(), stack.size() - at), stack.begin() + at);
  }
  std::vector<ggml_tensor*> tensors(copies);
  for (ggml_tensor*& tensor : tensors) {
    tensor = ggml_new_tensor_3d(context, type, columns, rows, count);
    Allocate(tensor);
    ggml_backend_tensor_set(tensor, stack.data(), 0, stack.size());
  }
  return tensors;
}

std::vector<Weights> LoadLayers(ggml_context* context, const std::string& folder, Sizes sizes,
                                ggml_type type, int copies) {
  const auto [hidden, width, experts, k] = sizes;
  const auto routers =
      LoadStacks(context, folder + "/router", GGML_TYPE_F32, 1, experts, hidden, /*copies=*/1);
  const auto gates = LoadStacks(context, folder + "/gate", type, experts, width, hidden, copies);
  const auto ups = LoadStacks(context, folder + "/up", type, experts, width, hidden, copies);
  const auto downs = LoadStacks(context, folder + "/down", type, experts, hidden, width, copies);
  std::vector<Weights> layers;
  for (int i = 0; i < copies; ++i) layers.push_back({routers[0], gates[i], ups[i], downs[i]});
  return layers;
}

// The operations that llama.cpp uses for Qwen3: softmax, top k, normalized weights and SwiGLU.
Graph BuildGraph(const Weights& weights, Sizes sizes, int tokens) {
  Context context = NewContext();
  ggml_context* c = context.get();
  ggml_cgraph* nodes = ggml_new_graph(c);
  ggml_tensor* x = ggml_new_tensor_2d(c, GGML_TYPE_F32, sizes.hidden, tokens);
  ggml_set_input(x);

  ggml_tensor* probabilities = ggml_soft_max(c, ggml_mul_mat(c, weights.router, x));
  ggml_tensor* chosen = ggml_argsort_top_k(c, probabilities, sizes.k);
  ggml_tensor* table = ggml_reshape_3d(c, probabilities, 1, sizes.experts, tokens);
  ggml_tensor* picked = ggml_reshape_2d(c, ggml_get_rows(c, table, chosen), sizes.k, tokens);
  ggml_tensor* shares = ggml_div(c, picked, ggml_sum_rows(c, picked));
  ggml_build_forward_expand(nodes, shares);

  ggml_tensor* inputs = ggml_reshape_3d(c, x, sizes.hidden, 1, tokens);
  ggml_tensor* up = ggml_mul_mat_id(c, weights.up, inputs, chosen);
  ggml_tensor* gate = ggml_mul_mat_id(c, weights.gate, inputs, chosen);
  ggml_tensor* outputs = ggml_mul_mat_id(c, weights.down, ggml_swiglu_split(c, gate, up), chosen);
  ggml_tensor* terms = ggml_mul(c, outputs, ggml_reshape_3d(c, shares, 1, sizes.k, tokens));

  const auto term = [&](int slot) {
    return ggml_view_2d(c, terms, sizes.hidden, tokens, terms->nb[2], slot * terms->nb[1]);
  };
  ggml_tensor* y = sizes.k == 1 ? ggml_cont(c, term(0)) : term(0);
  for (int slot = 1; slot < sizes.k; ++slot) y = ggml_add(c, y, term(slot));
  ggml_set_output(y);
  ggml_build_forward_expand(nodes, y);
  return {std::move(context), nodes, x, y};
}

// Runs the copies of the layer in rotation. Only the computation is timed, since llama.cpp builds
// a graph once and keeps its memory.
class Runner {
 public:
  Runner(std::vector<Weights> layers, Sizes sizes, int threads)
      : layers_(std::move(layers)), sizes_(sizes) {
    ggml_threadpool_params pool = ggml_threadpool_params_default(threads);
    ggml_backend_cpu_set_n_threads(backend_, threads);
    ggml_backend_cpu_set_threadpool(backend_, ggml_threadpool_new(&pool));
  }

  // Replaces the tokens by the layer's output, and returns the seconds that it took.
  double Call(float* values, int tokens) {
    const Graph graph = BuildGraph(layers_[calls_++ % layers_.size()], sizes_, tokens);
    Require(ggml_gallocr_alloc_graph(allocator_, graph.nodes), "out of memory");
    if (tokens > most_tokens_) ggml_backend_buffer_clear(graph.y->buffer, 0);  // Maps its pages.
    most_tokens_ = std::max(most_tokens_, tokens);
    ggml_backend_tensor_set(graph.x, values, 0, ggml_nbytes(graph.x));

    const auto start = std::chrono::steady_clock::now();
    const ggml_status status = ggml_backend_graph_compute(backend_, graph.nodes);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

    Require(status == GGML_STATUS_SUCCESS, ggml_status_to_string(status));
    ggml_backend_tensor_get(graph.y, values, 0, ggml_nbytes(graph.y));
    return elapsed.count();
  }

 private:
  const std::vector<Weights> layers_;
  const Sizes sizes_;
  const ggml_backend_t backend_ = ggml_backend_cpu_init();
  const ggml_gallocr_t allocator_ = ggml_gallocr_new(ggml_backend_cpu_buffer_type());
  size_t calls_ = 0;
  int most_tokens_ = 0;
};

void LogWarnings(ggml_log_level level, const char* text, void*) {
  if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
}

}  // namespace

int main(int argc, char** argv) {
  Require(argc == 9, "usage: ggml_peer FOLDER HIDDEN WIDTH EXPERTS K COPIES TYPE THREADS");
  const auto count = [argv](int position) {
    const int value = std::atoi(argv[position]);
    Require(value > 0, std::string(argv[position]) + " is not a positive number");
    return value;
  };
  const std::string folder = argv[1];
  const Sizes sizes = {count(2), count(3), count(4), count(5)};

  ggml_log_set(LogWarnings, nullptr);
  ggml_cpu_init();
  Require(ggml_cpu_has_avx2() || ggml_cpu_has_neon(),
          "this ggml has no vector code, so it is no fair peer; build it with GGML_NATIVE=ON");
  const Context context = NewContext();
  const auto layers = LoadLayers(context.get(), folder, sizes, TypeNamed(argv[7]), count(6));
  Runner runner(layers, sizes, count(8));
  const bool is_repacked = layers[0].up->extra != nullptr;
  std::cout << "ggml " << ggml_version() << ' ' << argv[7] << (is_repacked ? ", repacked" : "")
            << std::endl;

  int tokens;
  for (bool save; std::cin >> tokens >> save;) {
    Require(tokens > 0, "a call needs tokens");
    const size_t batch = size_t{1} * tokens * sizes.hidden;
    std::vector<float> values = ReadFloats(folder + "/x", batch);
    const size_t calls = values.size() / batch;
    double seconds = 0;
    for (size_t i = 0; i < calls; ++i) seconds += runner.Call(&values[i * batch], tokens);
    if (save) {
      std::ofstream(folder + "/y", std::ios::binary)
          .write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
    }
    std::cout << seconds / calls << std::endl;
  }
}
