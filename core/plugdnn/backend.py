"""The plugin author's API. A plugin imports this and `plugdnn`, and nothing else of the core."""

from plugdnn.builtin.reference import Reference
from plugdnn.builtin.wrappers import RelayoutWrapper
from plugdnn.caching import LruCache, cached_property
from plugdnn.extension.algorithm import (
    Algorithm,
    Bound,
    Context,
    JoinableLaunch,
    Kernel,
    Native,
    Rebind,
    Setup,
    Stage,
    Wire,
    Wrapper,
)
from plugdnn.extension.cpus import usable_cpus
from plugdnn.extension.device import Buffer, Device
from plugdnn.extension.hooks import BACKEND_VERSION, hookimpl
from plugdnn.extension.lookup import get_algorithm, get_device, get_dtype, get_operator
from plugdnn.extension.options import Options, get_options
from plugdnn.extension.packing import PackingKernel, in_sequence, packing_workspace
from plugdnn.extension.timing import median_seconds
from plugdnn.files import replacing
from plugdnn.forking import delaying_fork
from plugdnn.operators.accuracy import mismatch
from plugdnn.operators.auxiliary.attention import AttentionProblem, SoftmaxProblem
from plugdnn.operators.auxiliary.elementwise import (
    ElementwiseProblem,
    elementwise_dtype,
    elementwise_program,
)
from plugdnn.operators.auxiliary.expression import Expression, ExpressionBuilder, as_expression
from plugdnn.operators.auxiliary.gather import REFUSED_INDEX, GatherProblem
from plugdnn.operators.auxiliary.normalize import NormalizeProblem
from plugdnn.operators.auxiliary.pool import PoolProblem, pooled_size
from plugdnn.operators.auxiliary.program import APPROXIMATE, Primitive
from plugdnn.operators.auxiliary.reduce import ReduceProblem, reduce_dtype
from plugdnn.operators.auxiliary.resize import ResizeProblem
from plugdnn.operators.axes import Axis, phases, spatial_axes
from plugdnn.operators.base import Operator, Problem
from plugdnn.operators.conv_pair import ConvolutionPair
from plugdnn.operators.conv_pool import PooledConvolution
from plugdnn.operators.convolution import Convolution, WeightGradient
from plugdnn.operators.epilogue import Tail
from plugdnn.operators.fused import Fused
from plugdnn.operators.post_ops import ACTIVATIONS, BINARY, ELTWISE, TRANSCENDENTAL, PostOp
from plugdnn.operators.products import MatrixProduct
from plugdnn.operators.relayout import Conversion, conversion
from plugdnn.operators.transcendental import COARSE
from plugdnn.operators.window import Window
from plugdnn.runtime.function import bind, last_resort
from plugdnn.runtime.plan_family import BoundPlan, PlanFamily, Planning, Selection
from plugdnn.runtime.planner import refuse_during_capture
from plugdnn.runtime.request import pose
from plugdnn.selection.objections import objections
from plugdnn.tensors.arrays import ArrayLibrary, Launch, library_of
from plugdnn.tensors.arrays.jax import TracedError
from plugdnn.tensors.dtypes import QuantisedFamily, as_dtype
from plugdnn.tensors.layouts import Layout, as_layout
from plugdnn.tensors.loops import Loop, merge_axes, merged_stride
from plugdnn.tensors.operand import Operand
from plugdnn.tensors.storage import array_at, pack, unpack, values_at
from plugdnn.tensors.tensor import array_operand, guard, metadata_key
from plugdnn.tensors.tracing import launch_traced, traced_input
from plugdnn.text import printable
from plugdnn.tuning.distributed import tuning_turn
from plugdnn.tuning.store import (
    TuningResult,
    cache_directory,
    store_tuning_results,
    tuning_file,
    tuning_results,
    tuning_versions,
)

__all__ = [
    "ACTIVATIONS",
    "APPROXIMATE",
    "BACKEND_VERSION",
    "BINARY",
    "COARSE",
    "ELTWISE",
    "REFUSED_INDEX",
    "TRANSCENDENTAL",
    "Algorithm",
    "ArrayLibrary",
    "AttentionProblem",
    "Axis",
    "Bound",
    "BoundPlan",
    "Buffer",
    "Context",
    "Conversion",
    "Convolution",
    "ConvolutionPair",
    "Device",
    "ElementwiseProblem",
    "Expression",
    "ExpressionBuilder",
    "Fused",
    "GatherProblem",
    "JoinableLaunch",
    "Kernel",
    "Launch",
    "Layout",
    "Loop",
    "LruCache",
    "MatrixProduct",
    "Native",
    "NormalizeProblem",
    "Operand",
    "Operator",
    "Options",
    "PackingKernel",
    "PlanFamily",
    "Planning",
    "PoolProblem",
    "PooledConvolution",
    "PostOp",
    "Primitive",
    "Problem",
    "QuantisedFamily",
    "Rebind",
    "ReduceProblem",
    "Reference",
    "RelayoutWrapper",
    "ResizeProblem",
    "Selection",
    "Setup",
    "SoftmaxProblem",
    "Stage",
    "Tail",
    "TracedError",
    "TuningResult",
    "WeightGradient",
    "Window",
    "Wire",
    "Wrapper",
    "array_at",
    "array_operand",
    "as_dtype",
    "as_expression",
    "as_layout",
    "bind",
    "cache_directory",
    "cached_property",
    "conversion",
    "delaying_fork",
    "elementwise_dtype",
    "elementwise_program",
    "get_algorithm",
    "get_device",
    "get_dtype",
    "get_operator",
    "get_options",
    "guard",
    "hookimpl",
    "in_sequence",
    "last_resort",
    "launch_traced",
    "library_of",
    "median_seconds",
    "merge_axes",
    "merged_stride",
    "metadata_key",
    "mismatch",
    "objections",
    "pack",
    "packing_workspace",
    "phases",
    "pooled_size",
    "pose",
    "printable",
    "reduce_dtype",
    "refuse_during_capture",
    "replacing",
    "spatial_axes",
    "store_tuning_results",
    "traced_input",
    "tuning_file",
    "tuning_results",
    "tuning_turn",
    "tuning_versions",
    "unpack",
    "usable_cpus",
    "values_at",
]
