"""Which devices are in this process. Another one may lack the kernels, so its nodes stay stock."""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import tensorflow as tf

from ..base.errors import warn_once
from ..ops import KERNEL_OPS
from ..tf_private import runtime
from .captured import ask_library

_Task = tuple[str, int]
_ALONE: _Task = ("localhost", 0)
# The passes take only nodes on a CPU, and say where any other is placed.
_CPU, _REMOTE_CPU = "/device:CPU:", "/device:REMOTE_CPU:"


def is_placed(device: str) -> bool:
    return device.startswith("/job:")


def _task(device: str) -> _Task:
    spec = tf.DeviceSpec.from_string(device)
    return spec.job, spec.task or 0


def _eager_task() -> _Task:
    """Read without starting the eager runtime, which would fix its settings."""
    server = runtime.cluster(or_collective=True)
    return (server.job_name, server.task_index) if server else _ALONE


def remote(devices: Iterable[str]) -> set[str]:
    """Returns the devices that are not known to be in this process."""
    tasks = {device: _task(device) for device in devices if is_placed(device)}
    local = {_eager_task()}
    if not {*tasks.values()} <= local:
        local |= {(each.job_name, each.task_index) for each in runtime.started_servers()}
        # That is the name of a session's own devices, unless a cluster has taken it.
        if not any(job == _ALONE[0] and task for job, task in local):
            local.add(_ALONE)
    return {device for device, task in tasks.items() if task not in local}


def reaches_stock_worker(placed: Collection[str], tensors: Sequence[Any] | None) -> bool:
    """Whether a call of library kernels that are `placed` so may reach a task that lacks them.

    A call without tensors is part of a trace, which may later run anywhere.
    """
    named = (
        None if tensors is None else [*placed, runtime.device_name(), *(t.device for t in tensors)]
    )
    if task := placed and _without_op_library(named):
        warn_once(f"functions run on stock TensorFlow: {task} has not imported tf_mkl_passes")
    return bool(task)


def _without_op_library(devices: Iterable[str] | None) -> str | None:
    """A task of the connected cluster that cannot run the op library's kernels, among those that
    these devices may name. None stands for all devices."""
    names = [each.name for each in tf.config.list_logical_devices("CPU")]
    tasks = {_task(name) for name in names if is_placed(name)} - {_eager_task()}
    specs = [tf.DeviceSpec.from_string(name) for name in {*(devices or ())}]
    for job, task in sorted(tasks):
        if devices is None or any(s.job == job and s.task in (None, task) for s in specs):
            name = f"/job:{job}/task:{task}"
            if not _has_op_library(name, runtime.cluster().SerializeToString()):
                return name
    return None


@functools.cache
def _has_op_library(task: str, cluster: bytes) -> bool:
    try:
        with runtime.eagerly(f"{task}/CPU:0"), runtime.synchronously():
            ask_library(tf.zeros([1]))
    except tf.errors.NotFoundError:
        return False
    return True


def mark_remote(nodes: Iterable[Any], devices: Collection[str]) -> None:
    for node in nodes:
        if node.device in devices:
            node.device = tf.DeviceSpec.from_string(node.device).to_string()
            node.device = node.device.replace(_CPU, _REMOTE_CPU)


def unmark_remote(nodes: Iterable[Any]) -> None:
    for node in nodes:
        if _REMOTE_CPU in node.device:
            if node.op in KERNEL_OPS:
                raise NotImplementedError(f"{node.op} would be placed in another process")
            node.device = node.device.replace(_REMOTE_CPU, _CPU)
