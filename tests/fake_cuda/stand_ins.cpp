// What torch's C++ asks of a CUDA device while it traces a backward. This is loaded ahead of
// torch, both by LD_PRELOAD and under the driver's name.

extern "C" {

int fake_device_count = 0;  // card.py sets it

int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) {
  *flags = *is_active = 0;
  return 0;
}

}  // extern "C"

namespace c10::cuda {

signed char device_count() noexcept { return fake_device_count; }
bool hasPrimaryContext(signed char) { return false; }

}  // namespace c10::cuda
