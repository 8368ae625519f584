// Built in ways that the emulator must refuse, and for sm80.
__global__ void do_nothing() {}

int main() {
  do_nothing<<<1, 1>>>();
  return cudaDeviceSynchronize() == cudaSuccess ? 0 : 1;
}
