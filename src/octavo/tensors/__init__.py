"""Eager tensors. Importing this gives `Tensor` its methods."""

# ruff: noqa: F401, F403
from octavo.dtypes.dtype import *
from octavo.dtypes.promotion import promote_types as promote_types
from octavo.dtypes.quantization import QScheme as QScheme
from octavo.tensors import protocols
from octavo.tensors.core.conversion import *
from octavo.tensors.core.programs import get_num_threads as get_num_threads
from octavo.tensors.core.programs import set_num_threads as set_num_threads
from octavo.tensors.core.tensor import Tensor as Tensor
from octavo.tensors.interop import printing
from octavo.tensors.interop.protocols import *
from octavo.tensors.interop.pytorch import *
from octavo.tensors.ops import copying
from octavo.tensors.ops.arithmetic import *
from octavo.tensors.ops.creation import *
from octavo.tensors.ops.gemm.convolution import *
from octavo.tensors.ops.gemm.matmul import *
from octavo.tensors.ops.gemm.transposed_convolution import *
from octavo.tensors.ops.indexing import *
from octavo.tensors.ops.nn.activations import *
from octavo.tensors.ops.nn.embedding import *
from octavo.tensors.ops.nn.normalization import *
from octavo.tensors.ops.nn.pooling import *
from octavo.tensors.ops.nn.resizing import *
from octavo.tensors.ops.nn.shuffles import *
from octavo.tensors.ops.onnx_operators import *
from octavo.tensors.ops.reductions import *
from octavo.tensors.ops.shapes import *
from octavo.tensors.ops.sorting import *
from octavo.tensors.quantization.quantize import *
