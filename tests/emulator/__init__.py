"""Runs the package's CUDA kernels on the CPU.

`cupy` stands in for the part of CuPy that treespec calls, so tests go through the public functions.
`kernels` compiles a .cu file with g++ against cuda.h, and scheduler.cpp runs each CUDA thread as a
fiber. The emulator shows nothing about speed, streams or graphs, and does not cover torch's CUDA
tensors. It puts three rules on a kernel:

- Two blocks must never write one address, since the emulator would not notice.
- Use no PTX, CUB or half types. Read float16 and bfloat16 as integers.
- Compare logits by an integer key, since CuPy flushes subnormals to zero.
"""
