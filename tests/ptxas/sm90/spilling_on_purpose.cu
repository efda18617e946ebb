// Never run. It keeps 64 values alive in the 32 registers that its launch bounds leave.
__global__ void __launch_bounds__(1024, 2) spilling_on_purpose(volatile float* data) {
  constexpr int kCount = 64;
  float values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = data[i];
#pragma unroll
  for (int i = 0; i < kCount; ++i) data[i] = values[kCount - 1 - i];
}
