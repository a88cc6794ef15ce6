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

void run(const std::string& path, const std::string& libraries) {
  using Loader = torch::inductor::AOTIModelPackageLoader;
  const at::Tensor xyz = read_points(), ptr = at::tensor(std::vector<int64_t>{0, xyz.size(0)});
  const at::Device device(Loader::load_metadata_from_package(path, "model").at("AOTI_DEVICE_KEY"));
  load_library(libraries, "cpu");  // It holds the schemas.
  if (device.is_cuda()) load_library(libraries, "cuda");

  const c10::InferenceMode inference;
  Loader package(path);
  const at::Tensor logits = package.run({xyz.to(device), ptr.to(device)}).at(0).cpu();
  for (int64_t i = 0; i < logits.size(0); ++i) std::cout << logits.data_ptr<float>()[i] << '\n';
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
