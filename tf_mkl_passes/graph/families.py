"""Stock ops, grouped by what they do. Nothing is decided from the letters of a name."""


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


ADDS = _names("Add AddV2")
COMMUTATIVE = (
    *ADDS,
    *_names("AddN Mul Maximum Minimum SquaredDifference Equal NotEqual LogicalAnd LogicalOr"),
)
ACTIVATIONS = _names("Relu Relu6 LeakyRelu Elu Tanh Sigmoid")
ACTIVATION_GRADIENTS = _names("ReluGrad Relu6Grad TanhGrad SigmoidGrad")
UNARY = (
    *ACTIVATIONS,
    *_names("Neg Abs Square Sqrt Rsqrt Reciprocal Exp Log Log1p Erf Erfc Sin Cos Softplus Selu"),
)
BROADCASTING = (
    *ADDS,
    *_names("Sub Mul RealDiv DivNoNan Pow Maximum Minimum SquaredDifference SelectV2 LogicalAnd"),
    *_names("LogicalOr Equal NotEqual Less LessEqual Greater GreaterEqual"),
)
RESIZES = _names("ResizeBilinear ResizeNearestNeighbor")
RESHAPES = _names("Reshape Squeeze ExpandDims")
BATCH_NORMS = _names("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
BATCH_NORM_GRADIENTS = _names("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3")

BATCH_MATMULS = _names("BatchMatMul BatchMatMulV2")
MATMULS = ("MatMul", *BATCH_MATMULS)
INTEGER_PRODUCT = "BatchMatMulV3"  # which has a type for each side, and one for the sums
FAKE_QUANTS = _names(
    "FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel"
)
# What Grappler's remapper makes of a product and its epilogue.
REMAPPED = _names("_FusedConv2D _FusedConv3D _FusedDepthwiseConv2dNative _FusedMatMul")
UNARY_RUN = "_UnaryOpsComposition"  # and what it makes of several unary ops
CONVOLUTIONS = (*_names("Conv2D Conv3D DepthwiseConv2dNative"), *REMAPPED[:3])
INPUT_GRADIENTS = _names(
    "Conv2DBackpropInput DepthwiseConv2dNativeBackpropInput Conv3DBackpropInputV2"
)
FILTER_GRADIENTS = _names(
    "Conv2DBackpropFilter DepthwiseConv2dNativeBackpropFilter Conv3DBackpropFilterV2"
)
CONVOLUTION_GRADIENTS = (*INPUT_GRADIENTS, *FILTER_GRADIENTS)
PRODUCTS = (*CONVOLUTIONS, *CONVOLUTION_GRADIENTS, *MATMULS, "_FusedMatMul", "Einsum")
DEPTHWISE = _names(
    "DepthwiseConv2dNative _FusedDepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput "
    "DepthwiseConv2dNativeBackpropFilter"
)

MAX_POOLS, AVERAGE_POOLS = _names("MaxPool MaxPool3D"), _names("AvgPool AvgPool3D")
POOLS = (*MAX_POOLS, *AVERAGE_POOLS)
MAX_POOL_GRADIENTS = _names("MaxPoolGrad MaxPool3DGrad")
AVERAGE_POOL_GRADIENTS = _names("AvgPoolGrad AvgPool3DGrad")
POOL_GRADIENTS = (*MAX_POOL_GRADIENTS, *AVERAGE_POOL_GRADIENTS)
# These slide a window over tensors of rank 5.
VOLUMES = _names(
    "Conv3D _FusedConv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2 MaxPool3D AvgPool3D "
    "MaxPool3DGrad AvgPool3DGrad"
)

GATHERS = _names("ResourceGather GatherV2 Gather")
SCATTERS = tuple(f"ResourceScatter{name}" for name in _names("Add Sub Mul Div Min Max Update"))
# And the combiner of each.
SPARSE_SUMS = {
    f"SparseSegment{name}{suffix}": name.lower()
    for name in ("Sum", "Mean", "SqrtN")
    for suffix in ("", "WithNumSegments")
}

UPDATE_SLICE = "XlaDynamicUpdateSlice"  # which TensorFlow also runs outside XLA
LOOPS = _names("While StatelessWhile")
CALLS = _names("PartitionedCall StatefulPartitionedCall")
BRANCHES = _names("If StatelessIf Case StatelessCase")

# The ops that only a gradient has. An input gradient alone may be a transposed convolution.
BACKWARD_OPS = (
    *(*FILTER_GRADIENTS, *POOL_GRADIENTS, *BATCH_NORM_GRADIENTS, *ACTIVATION_GRADIENTS),
    "BiasAddGrad",
)


def _variants(op: str, suffixes: str) -> tuple[str, ...]:
    return op, *(op + suffix for suffix in suffixes.split())


QUANTIZED_CONVOLUTIONS = (
    *_variants("QuantizedConv2D", "PerChannel AndRelu AndRequantize AndReluAndRequantize"),
    *_variants(
        "QuantizedConv2DWithBias",
        "AndRelu AndRequantize AndReluAndRequantize SumAndRelu SumAndReluAndRequantize "
        "SignedSumAndReluAndRequantize",
    ),
)
QUANTIZED_DEPTHWISE = _variants(
    "QuantizedDepthwiseConv2D", "WithBias WithBiasAndRelu WithBiasAndReluAndRequantize"
)
QUANTIZED_MATMULS = _variants(
    "QuantizedMatMulWithBias", "AndRelu AndRequantize AndReluAndRequantize AndDequantize"
)
QUANTIZED_CONTRACTIONS = (*QUANTIZED_CONVOLUTIONS, *QUANTIZED_DEPTHWISE, *QUANTIZED_MATMULS)
QUANTIZED = (
    *_names("QuantizeV2 Dequantize QuantizedMaxPool QuantizedAvgPool QuantizedConcatV2"),
    *QUANTIZED_CONTRACTIONS,
)
