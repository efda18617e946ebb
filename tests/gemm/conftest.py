from gemm.back_ends import device as device
