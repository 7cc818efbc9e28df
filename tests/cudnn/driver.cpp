// Stands before the toolkit's stub of the driver, and lets cuDNN load the kernels that it has compiled. cuDNN can then
// finish a graph without a GPU, and say how much workspace that takes.
namespace {

int give_handle(void** handle) {
  static char anything = 0;
  *handle = &anything;
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the driver's names. Arguments that are not needed are left out.
extern "C" {
int cuLibraryLoadData(void** library) { return give_handle(library); }
int cuLibraryGetKernel(void** kernel) { return give_handle(kernel); }
int cuKernelGetFunction(void** function) { return give_handle(function); }
int cuLibraryUnload() { return 0; }
int cuKernelSetAttribute() { return 0; }
int cuFuncSetAttribute() { return 0; }
}
// NOLINTEND(readability-identifier-naming)
