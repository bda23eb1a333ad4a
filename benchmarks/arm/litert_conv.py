"""A quantised convolution as a LiteRT model of one operator."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import plugdnn as dnn
from plugdnn.workloads import Layer


class QuantisedConv(NamedTuple):
    layer: Layer
    x: dnn.Tensor  # NHWC
    w: dnn.Tensor  # OHWI
    bias: Any
    out_dtype: dnn.DType


def _record(kind: Any, **fields: object) -> Any:
    record = kind()
    vars(record).update(fields)
    return record


def _tensor(shape: Any, kind: int, buffer: int, scale: Any, zero_point: int, axis: int = 0) -> Any:
    scales = np.atleast_1d(scale).tolist()
    quantisation = _record(
        schema.QuantizationParametersT,
        scale=scales,
        zeroPoint=[zero_point] * len(scales),
        quantizedDimension=axis,
    )
    return _record(
        schema.TensorT, shape=list(shape), type=kind, buffer=buffer, quantization=quantisation
    )


def _operator(layer: Layer, is_depthwise: bool) -> Any:
    is_padded = any(map(any, layer.padding))
    name = "DepthwiseConv2DOptions" if is_depthwise else "Conv2DOptions"
    options = _record(
        getattr(schema, f"{name}T"),
        padding=schema.Padding.SAME if is_padded else schema.Padding.VALID,
        strideH=layer.stride[0],
        strideW=layer.stride[1],
        dilationHFactor=layer.dilation[0],
        dilationWFactor=layer.dilation[1],
        depthMultiplier=layer.w_shape[0] // layer.groups,
    )
    return _record(
        schema.OperatorT,
        inputs=[0, 1, 2],
        outputs=[3],
        builtinOptionsType=getattr(schema.BuiltinOptions, name),
        builtinOptions=options,
    )


def _model(conv: QuantisedConv) -> bytes:
    layer, x, w, out = conv.layer, conv.x.dtype, conv.w.dtype, conv.out_dtype
    is_depthwise = layer.groups > 1 and layer.w_shape[1] == 1
    weights = conv.w.array.swapaxes(0, 3) if is_depthwise else conv.w.array
    batch, channels, *space = layer.out_shape
    int8, int32 = schema.TensorType.INT8, schema.TensorType.INT32
    tensors = [
        _tensor(conv.x.array.shape, int8, 0, x.scale, x.zero_point),
        _tensor(weights.shape, int8, 1, w.scale, 0, axis=3 * is_depthwise),
        _tensor(conv.bias.shape, int32, 2, x.scale * w.scale, 0),
        _tensor((batch, *space, channels), int8, 0, out.scale, out.zero_point),
    ]
    code = getattr(schema.BuiltinOperator, "DEPTHWISE_CONV_2D" if is_depthwise else "CONV_2D")
    operators = [_operator(layer, is_depthwise)]
    data = [None, *(np.frombuffer(array.tobytes(), np.uint8) for array in (weights, conv.bias))]
    model = _record(
        schema.ModelT,
        version=3,
        operatorCodes=[
            _record(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=code, version=3)
        ],
        subgraphs=[
            _record(schema.SubGraphT, tensors=tensors, inputs=[0], outputs=[3], operators=operators)
        ],
        buffers=[_record(schema.BufferT, data=each) for each in data],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def litert_call(conv: QuantisedConv) -> tuple[Callable[[], object], Callable[[], Any]]:
    """A function that runs it on its input, and one that reads the result as NCHW."""
    interpreter = Interpreter(model_content=_model(conv), num_threads=1)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, conv.x.array)
    return interpreter.invoke, lambda: interpreter.get_tensor(3).transpose(0, 3, 1, 2)
