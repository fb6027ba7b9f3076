"""Starts the server, keeps its models up to date, and stops it on a signal."""

import asyncio
import gc
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from ..base.errors import Error
from . import metrics
from .errors import RequestError, log
from .grpc_api import GrpcServer
from .manager import Manager
from .rest_api import RestServer
from .settings import Settings

# Kubernetes kills a pod 30 seconds after it has asked it to stop.
_SECONDS_TO_STOP = 25
# Each request of a batch holds a thread, so batching needs many.
_THREADS_FOR_BATCHING = 256


def _in_background(work: Callable[[], None]) -> asyncio.Future[None]:
    """Unlike asyncio's own threads, this one is not waited for when the server stops."""
    done: Future[None] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(done)


def _load_first(manager: Manager, poll_seconds: int) -> None:
    """As in TensorFlow Serving, the ports open only once each model has a version."""
    manager.poll()
    while names := manager.unavailable():
        if poll_seconds == 0 or any(map(manager.has_given_up, names)):
            raise Error(f"no version of {', '.join(names)} can be loaded")
        time.sleep(poll_seconds)
        manager.poll()
    manager.check_labels(manager.configs)


def _repeat(seconds: int, step: Callable[[], None]) -> None:
    """A failure is logged once, and leaves the server as it was."""
    complaint = ""
    while seconds > 0:
        time.sleep(seconds)
        try:
            step()
            complaint = ""
        except Exception as error:  # the versions that are loaded must serve on
            if complaint != (complaint := str(error)):
                log.error("the models stay as they were: %s", complaint)
    threading.Event().wait()


async def _serve(settings: Settings, manager: Manager) -> None:
    flags, stopping = settings.flags, asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    stop = asyncio.ensure_future(stopping.wait())

    async def unless_stopped(*jobs: Callable[[], None]) -> None:
        waits: list[asyncio.Future] = [stop, *map(_in_background, jobs)]
        for finished in (await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED))[0]:
            finished.result()

    threads = _THREADS_FOR_BATCHING if flags.enable_batching else 4 * (os.cpu_count() or 1)
    grpc_server, rest = GrpcServer(manager, flags, threads), RestServer(manager, flags, threads)
    await unless_stopped(lambda: _load_first(manager, flags.file_system_poll_wait_seconds))
    if stop.done():
        return
    # A client that finds gRPC ready goes on to REST at once, so that one opens first.
    if flags.rest_api_port:
        await rest.start(_SECONDS_TO_STOP)
        log.info("Exporting HTTP/REST API at: %s:%d", flags.host, flags.rest_api_port)
        if flags.ssl_config_file:
            log.warning("--ssl_config_file is for gRPC only: the REST API is not encrypted")
    for address in grpc_server.start():
        log.info("Running gRPC ModelServer at %s", address)
    config_seconds = flags.model_config_file_poll_wait_seconds if flags.model_config_file else 0
    await unless_stopped(
        lambda: _repeat(flags.file_system_poll_wait_seconds, manager.poll),
        lambda: _repeat(config_seconds, lambda: manager.reload(settings.model_config())),
    )
    log.info("Stopping, once the requests in flight have finished")
    await asyncio.gather(rest.stop(), asyncio.to_thread(grpc_server.stop, _SECONDS_TO_STOP))


def serve(settings: Settings) -> None:
    """Returns after SIGTERM or SIGINT. Threads may then still be inside TensorFlow."""
    settings.session_config()  # a faulty file is an error now, and not one of each version
    try:
        manager = Manager(settings)
        metrics.REGISTRY.register(metrics.VersionCollector(manager.all_versions))
        gc.freeze()  # collecting after a change of version then skips TensorFlow's modules
        try:
            asyncio.run(_serve(settings, manager))
        finally:
            manager.loader.close()
    except RequestError as error:
        raise Error(str(error)) from None
