#pragma once

#include <dlfcn.h>

#include <cstdlib>

// The table that the function `symbol` returns, in the library that an environment variable names.
template <class Table>
const Table& load_wrapped_table(const char* symbol, const char* variable = "WRAPPED") {
  return *reinterpret_cast<const Table* (*)()>(dlsym(dlopen(std::getenv(variable), RTLD_NOW), symbol))();
}
