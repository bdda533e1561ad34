// Reads typed, checked fields from a Python dict.
#pragma once

#include <vector>

#include "common.h"

namespace gf::bindings {

class Fields {
 public:
  // Every array that is read is added to `alive`, since its pointer is used without the GIL or
  // after the call.
  Fields(py::dict values, std::vector<Array>& alive) : values_(std::move(values)), alive_(alive) {}

  bool has(const char* name) const { return values_.contains(name) && !values_[name].is_none(); }

  template <class T>
  T get(const char* name) const {
    require(has(name), name, " is missing");
    try {
      return values_[name].cast<T>();
    } catch (const py::cast_error&) {
      throw py::type_error(std::string(name) + " has the wrong type");
    }
  }

  Fields part(const char* name) const { return {get<py::dict>(name), alive_}; }

  Array array(const char* name) const {
    require(has(name), name, " is missing");
    if (!py::isinstance<Array>(values_[name])) {
      throw py::type_error(std::string(name) + " must be an array");
    }
    return alive_.emplace_back(get<Array>(name));
  }

  Index size(const char* name, int axis) const {
    const Array found = array(name);
    require(axis < found.ndim(), name, " has too few axes");
    return found.shape(axis);
  }

  template <class T = float>
  const T* input(const char* name, std::initializer_list<Index> shape) const {
    return bindings::input<T>(array(name), name, shape);
  }

  const float* optional_input(const char* name, std::initializer_list<Index> shape) const {
    return has(name) ? input(name, shape) : nullptr;
  }

  float* optional_output(const char* name, std::initializer_list<Index> shape) const {
    return has(name) ? output<float>(array(name), name, shape) : nullptr;
  }

 private:
  py::dict values_;
  std::vector<Array>& alive_;
};

}  // namespace gf::bindings
