// Runs a package from examples.export without Python.
//
//   run_package PACKAGE LIBRARY_FOLDER < points.txt > logits.txt
//
// Each input line is "x y z" in metres, and each output line a logit that is positive for ground.
// LIBRARY_FOLDER is torch_pointattn/lib. The package runs on the device that it was exported for.
#include <ATen/ATen.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

// Loading a library registers its operators, which the package calls by name.
void load_library(const std::string& folder, const std::string& device) {
  const std::string path = folder + "/libtorch_pointattn_" + device + ".so";
  if (!dlopen(path.c_str(), RTLD_NOW)) throw std::runtime_error(dlerror());
}

at::Tensor read_points() {
  std::vector<double> values;
  for (double value; std::cin >> value;) values.push_back(value);
  if (!std::cin.eof() || values.empty() || values.size() % 3 != 0) {
    throw std::runtime_error("the input must be lines of three numbers, x y z");
  }
  const at::Tensor xyz = at::tensor(values).view({-1, 3});
  return (xyz - xyz.mean(0)).to(at::kFloat);  // Survey coordinates are too large for float32.
}

// A package trusts its inputs, so they are held to the lines that pa.aoti.package has written about
// them: a name, a type, a device and the sizes, of which only a number is fixed.
void check_inputs(const std::string& description, const std::vector<at::Tensor>& inputs) {
  std::istringstream lines(description);
  size_t count = 0;
  for (std::string line; std::getline(lines, line); ++count) {
    if (count >= inputs.size()) continue;
    const at::Tensor& input = inputs[count];
    std::istringstream words(line);
    std::string name, type, device;
    words >> name >> type >> device;
    bool fits = type == (input.is_floating_point() ? "float32" : "int64");
    int64_t axis = 0;
    for (std::string size; words >> size; ++axis) {
      const bool is_fixed = size.find_first_not_of("0123456789") == std::string::npos;
      fits = fits && axis < input.dim() && (!is_fixed || std::stoll(size) == input.size(axis));
    }
    if (!fits || axis != input.dim()) {
      throw std::runtime_error("the package takes other inputs than these points: " + line);
    }
  }
  if (count != inputs.size()) throw std::runtime_error("the package must take xyz and ptr alone");
}

void run(const std::string& path, const std::string& libraries) {
  using Loader = torch::inductor::AOTIModelPackageLoader;
  const at::Tensor xyz = read_points(), ptr = at::tensor(std::vector<int64_t>{0, xyz.size(0)});
  const auto metadata = Loader::load_metadata_from_package(path, "model");
  const at::Device device(metadata.at("AOTI_DEVICE_KEY"));
  // A package that release 0.1.0 exported has no description, and takes just these.
  if (const auto inputs = metadata.find("torch_pointattn.tensors"); inputs != metadata.end()) {
    check_inputs(inputs->second, {xyz, ptr});
  }
  load_library(libraries, "cpu");  // It holds the schemas.
  if (device.is_cuda()) load_library(libraries, "cuda");

  const c10::InferenceMode inference;
  Loader package(path);
  const at::Tensor result = package.run({xyz.to(device).contiguous(), ptr.to(device)}).at(0);
  const at::Tensor logits = result.to(at::kCPU, at::kFloat).reshape({xyz.size(0), -1});
  const auto rows = logits.accessor<float, 2>();
  for (int64_t i = 0; i < rows.size(0); ++i) {
    for (int64_t c = 0; c < rows.size(1); ++c) std::cout << (c ? " " : "") << rows[i][c];
    std::cout << '\n';
  }
}

}  // namespace

int main(int count, char** arguments) {
  try {
    if (count != 3) throw std::runtime_error("usage: run_package PACKAGE LIBRARY_FOLDER < POINTS");
    run(arguments[1], arguments[2]);
  } catch (const std::exception& error) {
    const std::string message = error.what();
    std::cerr << "error: " << message.substr(0, message.find('\n')) << '\n';
    return 1;
  }
}
