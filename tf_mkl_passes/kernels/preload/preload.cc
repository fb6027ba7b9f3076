// A library for LD_PRELOAD, which loads the op library into a program that has no option for that,
// such as tensorflow_model_server.
//
// A preloaded library's initialisers run before the program's, when TensorFlow cannot register ops
// yet. So this wraps the C library's start-up function, and loads the ops just before `main`.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "tensorflow/c/c_api.h"

namespace {

using Main = int(int, char**, char**);
using Start = int(Main*, int, char**, void*, void*, void*, void*);

Main* program_main;

#define MKL_FIND(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_DEFAULT, #name))

int LoadAndRun(int count, char** arguments, char** environment) {
  const auto load = MKL_FIND(TF_LoadLibrary);
  const auto new_status = MKL_FIND(TF_NewStatus);
  const auto code = MKL_FIND(TF_GetCode);
  const auto message = MKL_FIND(TF_Message);
  // A program without TensorFlow, such as the shell that starts the server, is left alone.
  if (Dl_info own; load && new_status && code && message && dladdr(&program_main, &own)) {
    std::string path = own.dli_fname;
    path.replace(path.rfind('/') + 1, std::string::npos, "libtf_mkl_ops.so");
    TF_Status* const status = new_status();
    load(path.c_str(), status);
    if (code(status) != TF_OK) {
      std::fprintf(stderr, "tf_mkl_passes cannot preload %s: %s\n", path.c_str(), message(status));
      return EXIT_FAILURE;
    }
    std::fprintf(stderr, "tf_mkl_passes has loaded %s\n", path.c_str());
  }
  return program_main(count, arguments, environment);
}

}  // namespace

extern "C" [[gnu::visibility("default")]] int __libc_start_main(Main* main, int count,
                                                                char** arguments, void* init,
                                                                void* fini, void* loader_fini,
                                                                void* stack_end) {
  program_main = main;
  const auto start = reinterpret_cast<Start*>(dlsym(RTLD_NEXT, "__libc_start_main"));
  return start(LoadAndRun, count, arguments, init, fini, loader_fini, stack_end);
}
