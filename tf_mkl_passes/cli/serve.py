"""`serve` takes the flags of tensorflow_model_server, in its spelling, and some of its own."""

from __future__ import annotations

import functools
import logging
import os
import sys
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import click

from ..base.errors import Error
from . import common, rewriting

if TYPE_CHECKING:
    from ..models.model_files import Model

# Each flag's default, and its help.
_FLAGS: dict[str, tuple[Any, str]] = {
    "port": (8500, "The gRPC port, or 0 for none."),
    "rest_api_port": (0, "The REST port, or 0 for none."),
    "grpc_socket_path": ("", "A Unix socket for gRPC."),
    "host": ("127.0.0.1", "The address to listen on; 0.0.0.0 for all."),
    "model_name": ("default", "The name of the one model."),
    "model_base_path": ("", "Its folder, with a numbered folder for each version."),
    "model_config_file": ("", "A ModelServerConfig as text, in place of those two."),
    "model_config_file_poll_wait_seconds": (0, "How often to read it again, or 0 for never."),
    "file_system_poll_wait_seconds": (1, "How often to look for versions, or 0 for once."),
    "allow_config_reload": (False, "Let clients replace the model config."),
    "allow_version_labels_for_unavailable_models": (False, "Let a new label name any version."),
    "max_num_load_retries": (5, "How often to retry a version whose files have not changed."),
    "load_retry_interval_micros": (60_000_000, "The time between those retries."),
    "saved_model_tags": ("serve", "The tags of the graph to load."),
    "enable_model_warmup": (True, "Run a version's warm-up requests before it serves."),
    "num_request_iterations_for_warmup": (0, "How often to run each."),
    "enable_batching": (False, "Join concurrent requests into batches."),
    "batching_parameters_file": ("", "BatchingParameters as text."),
    "enable_per_model_batching_parameters": (False, "Prefer a version's batching_params.pbtxt."),
    "monitoring_config_file": ("", "A MonitoringConfig as text."),
    "ssl_config_file": ("", "An SSLConfig as text, for gRPC."),
    "grpc_channel_arguments": ("", "KEY=VALUE pairs for gRPC, with commas between."),
    "grpc_max_threads": (0, "Threads for gRPC, or 0 to choose."),
    "rest_api_num_threads": (0, "Threads for REST, or 0 to choose."),
    "rest_api_timeout_in_ms": (30_000, "The longest that a REST call may take."),
    "rest_api_enable_cors_support": (False, "Answer pages of any origin."),
    "max_request_bytes": (128 << 20, "The largest request, and the largest tensor in one."),
    "max_pending_requests": (1024, "The most requests at a time, for each of the two APIs."),
    "tensorflow_session_parallelism": (0, "The default of the next two."),
    "tensorflow_intra_op_parallelism": (0, "Threads for one op, or 0 to choose."),
    "tensorflow_inter_op_parallelism": (0, "Ops at a time, or 0 to choose."),
    "tensorflow_session_config_file": ("", "A ConfigProto as text."),
    "enable_signature_method_name_check": (False, "Require a signature's method_name to fit."),
    "enable_serialization_as_tensor_content": (False, "Answer with raw bytes in tensor_content."),
    "stock": (False, "Do not rewrite the models."),
    "freeze": (True, "Turn the variables that no signature writes into constants."),
}
# These make no difference here.
_IGNORED: dict[str, Any] = {
    **dict.fromkeys("num_load_threads num_unload_threads num_tflite_pools".split(), 0),
    "num_tflite_interpreters_per_pool": 0,
    "per_process_gpu_memory_fraction": 0.0,
    **dict.fromkeys("flush_filesystem_caches enable_grpc_healthcheck_service".split(), False),
    **dict.fromkeys("xla_cpu_compilation_enabled xla_gpu_compilation_enabled".split(), False),
    **dict.fromkeys(
        "remove_unused_fields_from_bundle_metagraph skip_initialize_tpu".split(), False
    ),
}
# Each of these is accepted only if it is empty or false.
_REFUSED: dict[str, tuple[Any, str]] = {
    "platform_config_file": ("", "use --tensorflow_session_config_file and the batching flags"),
    "thread_pool_factory_config_file": ("", "use the flags for parallelism"),
    "mixed_precision": ("", "use --precision bfloat16"),
    "prefer_tflite_model": (False, "only SavedModels are served"),
    "use_alts_credentials": (False, "use --ssl_config_file"),
    "enable_profiler": (False, "there is no profiler service; use `tf-mkl-passes explain`"),
}
_MAY_BE_NEGATIVE = ("load_retry_interval_micros", "tensorflow_inter_op_parallelism")


def _flag(name: str, default: Any, text: str | None) -> Callable[..., Any]:
    """A boolean is given as --name, --name=true or --name=false."""
    kind: dict[str, Any] = {"type": type(default)}
    if isinstance(default, bool):
        kind |= {"is_flag": False, "flag_value": "true"}
    elif isinstance(default, int) and name not in _MAY_BE_NEGATIVE:
        most = 65535 if name.endswith("port") else 2**31 - 1
        kind["type"] = click.IntRange(name.startswith(("max_req", "max_pending")) * 1, most)
    kind |= {"help": text, "hidden": text is None, "show_default": bool(default)}
    return click.option(f"--{name}", default=default, **kind)


def _flags(command: Callable[..., Any]) -> Callable[..., Any]:
    unlisted = _IGNORED | {name: default for name, (default, _) in _REFUSED.items()}
    options = [_flag(name, *described) for name, described in _FLAGS.items()]
    for option in reversed([*options, *(_flag(*each, None) for each in unlisted.items())]):
        command = option(command)
    return command


def _rewrite(options: Mapping[str, Any], model: Model) -> Model | None:
    """This runs in the process that tries a version. It returns None if nothing changes."""
    target = rewriting.choose_target(options, is_gated=True)
    rewritten, report = rewriting.rewritten(model, target, options, hollow=True)
    return rewritten if report.rewrites else None


@click.command()
@_flags
@common.target_options
@common.tuning_options
@click.version_option(package_name="tf-mkl-passes")
def serve(**options: Any) -> None:
    """Serve SavedModels over gRPC and REST, in place of tensorflow_model_server.

    Each version is rewritten as it loads, and compared with stock TensorFlow before it takes
    traffic. If it differs or is slower, the stock graph serves.
    """
    for name, (_, advice) in _REFUSED.items():
        if options[name]:
            raise Error(f"--{name} is not supported: {advice}")
    flags = types.SimpleNamespace(**options)
    if not (flags.model_base_path or flags.model_config_file):
        raise Error("give --model_base_path or --model_config_file")
    if not (flags.port or flags.grpc_socket_path or flags.rest_api_port):
        raise Error("give --port, --grpc_socket_path or --rest_api_port")
    if flags.port and flags.port == flags.rest_api_port:
        raise Error("--rest_api_port cannot be the same as --port")
    if flags.batching_parameters_file and not flags.enable_batching:
        raise Error("--batching_parameters_file is set without --enable_batching")
    if not flags.host:
        raise Error("--host is empty; give 0.0.0.0 to listen on every address")
    rewriting.choose_target(options, is_gated=True)
    try:
        from ..serving import server, settings
    except ModuleNotFoundError as error:
        raise Error(f"serve needs {error.name}; install tf-mkl-passes[serve]") from None

    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    server.log.addHandler(handler)
    server.log.setLevel(logging.INFO)
    server.log.propagate = False
    rewrite = None if flags.stock else functools.partial(_rewrite, {**options, "outputs": None})
    server.serve(settings.Settings(flags, rewrite, common.config_of(options).max_error))
    sys.stderr.flush()
    os._exit(0)  # a thread that is still loading a version would abort the interpreter's own exit
