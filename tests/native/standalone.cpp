// Tests the kernels without Python, so that scripts/test_neon can run them under emulation.
// Each instruction set is compared with scalar loops in double precision.
#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "../../csrc/base/openmp.h"
#include "../../csrc/frozen/layers.h"
#include "../../csrc/graph/dense.h"
#include "../../csrc/layer/encoder_layer.h"
#include "../../csrc/layer/rowwise.h"
#include "../../csrc/simd/isa.h"

namespace {

using gf::Index;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;

std::mt19937 generator;
const bool kThreaded = gf::openmp::attach(
    [](const char* name) { return dlsym(dlopen("libgomp.so.1", RTLD_NOW), name); });
gf::Team team(2);
int failures = !kThreaded;

Floats random_floats(Index count) {
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

template <class Found, class Expected>
void compare(const char* name, const Found& found, const Expected& expected, double tolerance) {
  double error = 0, norm = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(found[i] - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  if (std::sqrt(error) <= tolerance * std::sqrt(norm)) return;
  std::printf("%s: error %.1e\n", name, std::sqrt(error / norm));
  ++failures;
}

// reference/dropout.py's hash.
double dropout_factor(std::uint32_t token, std::uint32_t head, std::uint32_t key, double p) {
  const auto mix = [](std::uint32_t x) {
    x = (x ^ (x >> 16)) * 0x21F0AAADu;
    return (x ^ (x >> 15)) * 0x735A2D97u;
  };
  constexpr std::uint32_t kStep = 0x9E3779B9u;
  const std::uint32_t stream = mix(mix(token * kStep) ^ mix(head * kStep));
  return mix(stream + key * kStep) >> 1 >= static_cast<std::uint32_t>(p * 0x1p31) ? 1 / (1 - p) : 0;
}

void test_attention(Index n, Index heads, Index dim, double p, bool has_factors) {
  // The rounding error of a relation's gradient grows with its pairs, so large graphs have more.
  const Index relations = 9 + n / 4, width = heads * dim, count = n * width;
  const Floats q = random_floats(count), k = random_floats(count), v = random_floats(count);
  const Floats grad_out = random_floats(count);
  Floats table = random_floats(relations * heads), stats(2 * n * heads), grad_table(table.size());
  Floats out(count), grad_q(count), grad_k(count), grad_v(count);
  const auto factor = [&] {
    return has_factors ? random_floats(table.size()) : Floats(table.size(), 1);
  };
  const Floats a = factor(), c = factor();
  Floats grad_a(table.size()), grad_c(table.size());
  std::fill_n(table.begin(), heads, -INFINITY);
  std::vector<std::uint16_t> ids(n * n);
  // Each row sees two different relations, or the table's gradient could be zero in theory.
  for (Index pair = 0; pair < n * n; ++pair) {
    ids[pair] = pair % n < 2 ? 1 + pair % n : generator() % relations;
  }
  gf::Attention problem{n,
                        heads,
                        dim,
                        {q.data(), width},
                        {k.data(), width},
                        {v.data(), width},
                        {out.data(), width},
                        stats.data(),
                        relations,
                        table.data(),
                        heads,
                        1,
                        &n,
                        n * n,
                        ids.data(),
                        false,
                        0.25f,
                        {p, 0}};
  if (has_factors) problem.score_factor = a.data(), problem.weight_factor = c.data();
  gf::attention_forward(problem, team);
  gf::attention_backward(problem,
                         {{grad_out.data(), width},
                          {grad_q.data(), width},
                          {grad_k.data(), width},
                          {grad_v.data(), width},
                          grad_table.data(),
                          grad_a.data(),
                          grad_c.data(),
                          heads,
                          nullptr,
                          false},
                         team);

  Doubles true_out(count), true_q(count), true_k(count), true_v(count), true_table(table.size());
  Doubles true_a(table.size()), true_c(table.size());
  for (Index row = 0; row < n * heads; ++row) {
    const Index i = row / heads, h = row % heads, at = row * dim;
    Doubles products(n), weights(n), grad_weights(n);
    double total = 0, delta = 0;
    for (Index j = 0; j < n; ++j) {
      const Index r = ids[i * n + j] * heads + h;
      for (Index d = 0; d < dim; ++d) {
        products[j] += 0.25 * q[at + d] * k[j * width + h * dim + d];
        grad_weights[j] +=
            dropout_factor(i, h, j, p) * grad_out[at + d] * v[j * width + h * dim + d];
      }
      total += weights[j] = std::exp(products[j] * a[r] + table[r]);
      delta += weights[j] * c[r] * grad_weights[j];
    }
    for (Index j = 0; j < n; ++j) {
      const Index r = ids[i * n + j] * heads + h;
      const double kept = weights[j] / total * c[r] * dropout_factor(i, h, j, p);
      const double grad_score = weights[j] / total * (c[r] * grad_weights[j] - delta / total);
      true_table[r] += grad_score;
      true_a[r] += grad_score * products[j];
      true_c[r] += weights[j] / total * grad_weights[j];
      for (Index d = 0, key = j * width + h * dim; d < dim; ++d, ++key) {
        true_out[at + d] += kept * v[key];
        true_v[key] += kept * grad_out[at + d];
        true_q[at + d] += 0.25 * a[r] * grad_score * k[key];
        true_k[key] += 0.25 * a[r] * grad_score * q[at + d];
      }
    }
  }
  compare("out", out, true_out, 2e-6);
  compare("grad_q", grad_q, true_q, 2e-6);
  compare("grad_k", grad_k, true_k, 2e-6);
  compare("grad_v", grad_v, true_v, 2e-6);
  compare("grad_table", grad_table, true_table, 2e-6);
  if (!has_factors) return;
  compare("grad_score_factor", grad_a, true_a, 2e-6);
  compare("grad_weight_factor", grad_c, true_c, 2e-6);
}

void test_paths(Index n) {
  const Index edges = 3 * n;
  std::vector<Index> ends(2 * edges), distance(n * n), path(n * n);
  std::vector<Index> true_distance(n * n, gf::kUnreachable), true_path = true_distance;
  for (Index& end : ends) end = generator() % n;
  const gf::Graphs graphs({1, &n, &edges, edges, ends.data(), ends.data() + edges, nullptr, 0});
  gf::path_matrices(graphs, false, distance.data(), path.data(), team);

  for (Index e = 0; e < edges; ++e) true_distance[ends[e] * n + ends[edges + e]] = 1;
  for (Index i = 0; i < n; ++i) true_distance[i * n + i] = 0;
  for (Index pair = 0; pair < n * n; ++pair) {
    if (true_distance[pair] <= 1) true_path[pair] = -1;
  }
  for (Index k = 0; k < n; ++k) {
    for (Index pair = 0; pair < n * n; ++pair) {
      const Index through = true_distance[pair / n * n + k] + true_distance[k * n + pair % n];
      if (through < true_distance[pair]) true_distance[pair] = through, true_path[pair] = k;
    }
  }
  compare("distance", distance, true_distance, 0);
  compare("path", path, true_path, 0);
}

void test_rowwise(Index width) {
  const Floats x = random_floats(width), y = random_floats(width), weight = random_floats(width);
  Floats normed(width), activated(width);
  gf::add_norm_forward({1,
                        width,
                        x.data(),
                        y.data(),
                        weight.data(),
                        y.data(),
                        0,
                        {0, 0},
                        normed.data(),
                        nullptr,
                        nullptr},
                       team);
  gf::gelu({1, width, x.data(), nullptr, {0, 0}, activated.data()}, team);
  double mean = 0, variance = 0;
  for (Index c = 0; c < width; ++c) mean += (x[c] + y[c]) / static_cast<double>(width);
  for (Index c = 0; c < width; ++c) variance += std::pow(x[c] + y[c] - mean, 2) / width;
  Doubles true_normed(width), true_activated(width);
  for (Index c = 0; c < width; ++c) {
    true_normed[c] = (x[c] + y[c] - mean) / std::sqrt(variance) * weight[c] + y[c];
    true_activated[c] = x[c] * std::erfc(-x[c] / std::sqrt(2.0)) / 2;
  }
  compare("add_norm", normed, true_normed, 2e-6);
  compare("gelu", activated, true_activated, 2e-6);
}

// Both passes of a linear map.
void test_linear(Index rows, gf::Format format, double tolerance) {
  const Index inputs = 32, outputs = 80;
  const Floats x = random_floats(rows * inputs), grad_out = random_floats(rows * outputs);
  const Floats weight = random_floats(outputs * inputs), bias = random_floats(outputs);
  Floats out(grad_out.size()), grad_x(x.size()), grad_weight(weight.size()), grad_bias(outputs);
  const gf::Linears<const float> linear{inputs, outputs, {{weight.data(), bias.data()}}};
  Floats memory(gf::packed_size(linear, format));
  const auto packed = [&](gf::Pass pass) {
    return gf::pack_linears({linear}, format, pass, memory.data(), team)[0];
  };
  gf::multiply({packed(gf::Pass::kForward), rows, {x.data(), inputs}, {out.data(), outputs}}, team);
  gf::multiply(
      {packed(gf::Pass::kBackward), rows, {grad_out.data(), outputs}, {grad_x.data(), inputs}},
      team);
  gf::weight_gradients({inputs, outputs, {{grad_weight.data(), grad_bias.data()}}}, false, format,
                       rows, x.data(), grad_out.data(), team);

  Doubles true_out(out.size()), true_x(x.size()), true_weight(weight.size()), true_bias(outputs);
  for (Index at = 0; at < rows * outputs; ++at) {
    const Index r = at / outputs, o = at % outputs;
    true_out[at] = bias[o], true_bias[o] += grad_out[at];
    for (Index i = 0; i < inputs; ++i) {
      true_out[at] += x[r * inputs + i] * weight[o * inputs + i];
      true_x[r * inputs + i] += grad_out[at] * weight[o * inputs + i];
      true_weight[o * inputs + i] += grad_out[at] * x[r * inputs + i];
    }
  }
  compare("linear", out, true_out, tolerance);
  compare("grad_x", grad_x, true_x, tolerance);
  compare("grad_weight", grad_weight, true_weight, tolerance);
  compare("grad_bias", grad_bias, true_bias, 2e-6);
}

template <class Integer>
void test_integers(Index rows, gf::Format format, int largest, double tolerance) {
  const Index inputs = 48, outputs = 32, per_word = 4 / sizeof(Integer);
  const Floats x = random_floats(rows * inputs), ones(inputs, 1);
  Floats out(rows * outputs), sums(outputs);
  Doubles true_out(out.size());
  std::vector<std::uint32_t> words(outputs * inputs / per_word);
  for (Index at = 0; at < outputs * inputs; ++at) {
    const Index o = at / inputs, i = at % inputs;
    const Integer w = static_cast<int>(generator() % (2 * largest + 1)) - largest;
    std::uint32_t& word = words[(o / 16 * inputs + i) / per_word * 16 + o % 16];
    std::memcpy(reinterpret_cast<char*>(&word) + i % per_word * sizeof w, &w, sizeof w);
    sums[o] += w;
    for (Index r = 0; r < rows; ++r) true_out[r * outputs + o] += w * x[r * inputs + i];
  }
  const gf::Packed map{format,  outputs,     inputs,      words.data(),
                       nullptr, ones.data(), sums.data(), ones.data()};
  gf::multiply({map, rows, {x.data(), inputs}, {out.data(), outputs}}, team);
  compare("integers", out, true_out, tolerance);
}

// The layer's gradient against its differences, and a frozen layer against the layer.
void test_layer(Index n) {
  const Index heads = 8, dim = 2, width = 16, area = width * width, count = n * width;
  const Floats x = random_floats(count), step = random_floats(count);
  const Floats table = random_floats(heads * n), bias = random_floats(width);
  Floats weight = random_floats(area), out(count), grad_x(count);
  for (float& w : weight) w /= 4;
  std::vector<std::uint16_t> ids(n * n);
  for (std::uint16_t& id : ids) id = generator() % n;
  gf::EncoderLayer layer{};
  gf::Attention& a = layer.attention;
  a.tokens = a.relations = n, a.heads = a.table_pitch = heads, a.dim = dim, a.scale = 1;
  a.table = table.data(), a.graphs = 1, a.sizes = &n, a.pairs = n * n, a.ids = ids.data();
  const gf::WeightAndBias<const float> all{weight.data(), bias.data()};
  layer.hidden = width, layer.weights = {all, all, all, all, all, all, all, all};
  Floats saved(n * layer.saved_per_token());
  layer.saved = saved.data();
  const auto loss_at = [&](float distance) {
    Floats moved = x;
    for (Index i = 0; i < count; ++i) moved[i] += distance * step[i];
    layer.x = moved.data();
    gf::layer_forward(layer, out.data(), team);
    layer.x = x.data();
    return std::inner_product(out.begin(), out.end(), step.begin(), 0.0);
  };
  const double slope = (loss_at(2e-3f) - loss_at(-2e-3f)) / 4e-3;
  loss_at(0);
  gf::layer_backward(layer, {step.data(), grad_x.data(), nullptr, false, {}}, team);
  compare("slope", Doubles{std::inner_product(grad_x.begin(), grad_x.end(), step.begin(), 0.0)},
          Doubles{slope}, 1e-2);

  Floats folded(area), folded_bias(width), out_proj(area), memory(6 * (area + width)), found(count);
  for (Index at = 0; at < area; ++at) {
    const Index c = at / width, i = at % width, to = c % dim * heads + c / dim;
    folded[to * width + i] = weight[at], folded_bias[to] = bias[c];
    out_proj[i * width + to] = weight[i * width + c];
  }
  const gf::WeightAndBias<const float> one{folded.data(), folded_bias.data()};
  const std::vector<gf::Packed> maps =
      gf::pack_linears({{width, width, {one, one, one}},
                        {width, width, {{out_proj.data(), bias.data()}}},
                        {width, width, {all}}},
                       gf::Format::kFp32, gf::Pass::kForward, memory.data(), team);
  const gf::Norm norm{weight.data(), bias.data(), 0};
  gf::run_frozen_layers({{heads, dim, heads, maps[0], maps[1], maps[2], maps[2], norm, norm,
                          gf::Activation::kGelu, false}},
                        width, a, nullptr, x.data(), false, found.data(), team);
  compare("frozen", found, out, 1e-5);
}

}  // namespace

int main() {
  for (const std::string& name : gf::supported_isas()) {
    gf::select_isa(name);
    for (const Index n : {2, 13, 43, 110}) {
      for (const char* kernel : {"heads", "keys"}) {
        gf::select_attention_kernel(kernel);
        test_attention(n, 8, 10, 0, false);
        test_attention(n, 8, 10, 0.25, true);
        test_attention(n, 17, 24, 0.25, false);
        test_attention(n, 3, 3, 0.25, true);
      }
      gf::select_attention_kernel("");
      test_attention(2 * n, 1, 70, 0.25, false);
      test_paths(n);
      test_rowwise(n);
      test_linear(n, gf::Format::kFp32, 2e-6);
      test_linear(n, gf::Format::kBf16, 5e-3);
      test_integers<std::int16_t>(n, gf::Format::kInt16, 5000, 2e-4);
      test_integers<std::int8_t>(n, gf::Format::kInt8, 127, 1e-2);
      test_integers<std::int8_t>(n, gf::Format::kSmallInt8, 32, 1e-2);
      test_layer(n);
    }
    std::printf("%s: %d failures so far\n", name.c_str(), failures);
  }
  return failures > 0;
}
