"""ONNX Runtime and OpenVINO on a whole ONNX file, in float32 and in their own int8.

Their int8 has signed weights, so without VNNI its sums saturate at 16 bits. Quantised files are
kept in a folder, so that a later run only loads them.
"""

# ruff: noqa: E402
import logging
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

# No telemetry. OpenVINO and NNCF opt out under CI, and use a stub if the client cannot be imported.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "CI": "true", "NNCF_CI": "1"}
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import onnxruntime
import openvino

__all__ = ["Feeds", "Run", "int8_files", "openvino", "openvino_settings", "runs", "session"]

Feeds = dict[str, Any]
Run = Callable[[], Any]
onnxruntime.set_default_logger_severity(3)


def session(model: Path | bytes, threads: int, profile: str | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its workers would otherwise go on spinning through the next library's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile:
        options.enable_profiling, options.profile_file_prefix = True, profile
    return onnxruntime.InferenceSession(model, options)


def openvino_settings(threads: int) -> dict[str, Any]:
    return {
        "INFERENCE_NUM_THREADS": threads,
        "NUM_STREAMS": 1,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }


def _read(file: Path, feeds: Feeds) -> Any:
    """OpenVINO's model, with fixed sizes, for which it is fastest."""
    model = openvino.Core().read_model(file)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    return model


def _on_openvino(file: Path, feeds: Feeds, threads: int) -> Run:
    compiled = openvino.Core().compile_model(_read(file, feeds), "CPU", openvino_settings(threads))
    request = compiled.create_infer_request()
    return partial(request.infer, feeds, share_inputs=True, share_outputs=True)


def _quantise_statically(file: Path, samples: Sequence[Feeds], to: Path) -> None:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        batches = iter(samples)

        def get_next(self) -> Feeds | None:
            return next(self.batches, None)

    quantization.quant_pre_process(file, to, skip_symbolic_shape=True)
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(to, to, Reader(), per_channel=True, activation_type=unsigned)


def _quantise_dynamically(file: Path, samples: Sequence[Feeds], to: Path) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(file, to, op_types_to_quantize=["MatMul"], per_channel=True)


def _quantise_by_nncf(file: Path, samples: Sequence[Feeds], to: Path, attends: bool) -> None:
    import nncf

    nncf.set_log_level(logging.ERROR)
    model = nncf.quantize(
        _read(file, samples[0]),
        nncf.Dataset(samples),
        subset_size=len(samples),
        model_type=nncf.ModelType.TRANSFORMER if attends else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(disable_bias_correction=True),
    )
    openvino.save_model(model, to, compress_to_fp16=False)


def int8_files(file: Path, samples: Sequence[Feeds], stem: Path, attends: bool) -> list[Path]:
    """For ONNX Runtime and for OpenVINO, each quantised as its documentation advises."""
    for_onnx_runtime = _quantise_dynamically if attends else _quantise_statically
    makers: dict[str, Callable[[Path, Sequence[Feeds], Path], None]] = {
        ".onnx": for_onnx_runtime,
        ".xml": partial(_quantise_by_nncf, attends=attends),
    }
    files = [stem.with_name(stem.name + suffix) for suffix in makers]
    for to, make in zip(files, makers.values(), strict=True):
        if not to.exists():
            make(file, samples, to)
    return files


def runs(files: Sequence[Path], feeds: Feeds, threads: int) -> list[Run]:
    """ONNX Runtime on the first file, and OpenVINO on the last."""
    on_onnx_runtime = partial(session(files[0], threads).run, None, feeds)
    return [on_onnx_runtime, _on_openvino(files[-1], feeds, threads)]
