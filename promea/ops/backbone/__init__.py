"""CPU kernels for the layers of a backbone.

One source is compiled for AVX2 (`int16`, with float32 feature maps) and for AVX-512 VNNI with BF16 (`bf16`).

- Winograd convolution, for 3 x 3 kernels with stride 1, padding 1, one group and channel counts that are
  multiples of 32. Weights are transformed in every call, so fewer than 16 tiles take another path.
- In training, the first BatchNorm and the max pooling of timm's ResNets, fused.
- In inference, a plain block of timm's `VisionTransformer`, with LayerNorm, bias, GELU and residual fused
  into its products. The last block computes only the class token.
- Under `int16`, other linear layers, and in inference dense convolutions, with at least 64 inputs and
  outputs.

Each vector of a dot product is scaled to the length 32,000 and rounded, so no 32-bit sum can overflow. Tests
hold linear layers within 0.1% of float64 and convolutions within 0.25%; rounding to bf16 alone costs 0.17%.
No result depends on other rows or on the thread count. The kernels run in uncompiled jobs, after a self-test.
Processors with AMX keep oneDNN, and those with AVX-512 but no BF16 keep float32.
"""
