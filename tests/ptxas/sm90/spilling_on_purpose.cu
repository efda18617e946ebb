// Never run. It keeps 64 values alive in 32 registers.
__global__ void __maxnreg__(32) spilling_on_purpose(volatile float* data) {
  constexpr int kCount = 64;
  float values[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = data[i];
#pragma unroll
  for (int i = 0; i < kCount; ++i) data[i] = values[kCount - 1 - i];
}
