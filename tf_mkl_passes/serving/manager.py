"""Keeps the loaded versions in line with the model config and with the folders that it names."""

import ctypes
import dataclasses
import gc
import math
import re
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
from grpc import StatusCode
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse

from ..base.errors import Error, first_line
from ..models import paths
from .errors import RequestError, log
from .loading import Loader
from .servable import Servable
from .settings import Settings
from .trial import Verdict

# The status keeps this many of a model's versions that have ended.
_MOST_ENDED = 100
_VERSION = re.compile(r"[0-9]{1,18}")


@dataclasses.dataclass(frozen=True)
class Version:
    path: str
    state: str = "LOADING"
    servable: Servable | None = None
    verdict: Verdict | None = None
    # After a failure: why, how often and when, and the files as they were then.
    error: str = ""
    failures: int = 0
    failed_at: float = 0.0
    files: object = None


def _files(path: str) -> object:
    """The name, size and time of each file, which change while a version is being copied."""
    with paths.file_errors("read", path):
        names = [name for name, is_folder in paths.tree(path) if not is_folder]
        stats = [tf.io.gfile.stat(f"{path}/{name}") for name in names]
    return [(name, s.length, s.mtime_nsec) for name, s in zip(names, stats, strict=True)]


def _checked(config: Any) -> dict[str, Any]:
    if config.WhichOneof("config") != "model_config_list":
        raise RequestError("ServerCore accepts only a ModelServerConfig with a model_config_list")
    models = {}
    for model in config.model_config_list.config:
        if not model.name or not model.base_path:
            raise RequestError("Each model of the config needs a name and a base_path")
        if model.name in models:
            raise RequestError(f"Illegal to list model {model.name} multiple times in config list")
        if model.model_platform not in ("", "tensorflow"):
            raise RequestError(f"model_platform {model.model_platform} is not supported")
        if model.HasField("logging_config"):
            raise RequestError(f"logging_config, of model {model.name}, is not supported")
        models[model.name] = model
    return models


class Manager:
    """Requests read `versions` without a lock, since each change replaces its dictionaries."""

    def __init__(self, settings: Settings) -> None:
        self._flags, self.loader = settings.flags, Loader(settings)
        self.configs: Mapping[str, Any] = _checked(settings.model_config())
        self.versions: Mapping[str, Mapping[int, Version]] = {}
        self._changing = threading.RLock()
        self._complaints: dict[str, str] = {}

    def servable(self, spec: Any) -> Servable:
        """Finds the version that a request's `ModelSpec` asks for."""
        number = self._number(spec)
        versions = self.versions.get(spec.name, {})
        for each in versions if number is None else versions.keys() & {number}:
            if servable := versions[each].servable:
                return servable
        asked = f"Latest({spec.name})" if number is None else f"Specific({spec.name}, {number})"
        raise RequestError(f"Servable not found for request: {asked}", StatusCode.NOT_FOUND)

    def _number(self, spec: Any) -> int | None:
        if not spec.name:
            raise RequestError("Missing ModelSpec, or its model name")
        if spec.WhichOneof("version_choice") != "version_label":
            return spec.version.value if spec.HasField("version") else None
        config = self.configs.get(spec.name)
        if config is None or spec.version_label not in config.version_labels:
            raise RequestError(f"Unrecognized servable version label: {spec.version_label}")
        return config.version_labels[spec.version_label]

    def status(self, spec: Any) -> Any:
        wanted, response = self._number(spec), GetModelStatusResponse()
        for number, version in self.versions.get(spec.name, {}).items():
            if wanted in (None, number):
                code = "UNKNOWN" if version.error else "OK"
                status = {"error_code": code, "error_message": version.error}
                response.model_version_status.add(
                    version=number, state=version.state, status=status
                )
        if not response.model_version_status:
            which = "any versions" if wanted is None else f"version {wanted}"
            raise RequestError(f"Could not find {which} of model {spec.name}", StatusCode.NOT_FOUND)
        return response

    def all_versions(self) -> Iterator[tuple[str, int, Version]]:
        return ((name, *item) for name, each in self.versions.items() for item in each.items())

    def unavailable(self) -> list[str]:
        """The models of the config that have no version to serve."""
        return sorted(
            self.configs.keys() - {name for name, _, v in self.all_versions() if v.servable}
        )

    def has_given_up(self, name: str) -> bool:
        failures = [v.failures for v in self.versions.get(name, {}).values()]
        return bool(failures) and min(failures) > self._flags.max_num_load_retries

    def check_labels(self, configs: Mapping[str, Any]) -> None:
        """A label that is in use may only move to a version that is available."""
        for name, config in configs.items():
            before = self.configs[name].version_labels if name in self.configs else {}
            for label, number in config.version_labels.items():
                is_free = self._flags.allow_version_labels_for_unavailable_models and (
                    before.get(label, number) == number
                )
                version = self.versions.get(name, {}).get(number)
                if not is_free and not (version and version.servable):
                    raise RequestError(
                        f"Request to assign label to version {number} of model {name}, "
                        "which is not currently available for inference",
                        StatusCode.FAILED_PRECONDITION,
                    )

    def reload(self, config: Any) -> None:
        """Applies a new config, and returns once its models have been tried."""
        configs = _checked(config)
        with self._changing:
            if configs != self.configs:
                self.check_labels(configs)
                self.configs = configs
                self.poll()

    def poll(self) -> None:
        """Loads what the policies ask for, and only then unloads the rest."""
        with self._changing:
            for name, config in self.configs.items():
                try:
                    self._update(name, config)
                except Error as error:
                    if self._complaints.get(name) != str(error):
                        log.warning("%s: %s", name, error)
                    self._complaints[name] = str(error)
            for name in self.versions.keys() - self.configs.keys():
                self._unload_all_but(name, set())

    def _update(self, name: str, config: Any) -> None:
        base, policy = paths.plain(config.base_path), config.model_version_policy
        with paths.file_errors("read", base):
            found = {int(n): f"{base}/{n}" for n in paths.children(base) if _VERSION.fullmatch(n)}
        kind = policy.WhichOneof("policy_choice") or "latest"
        numbers = found.keys() & policy.specific.versions if kind == "specific" else found.keys()
        most = max(policy.latest.num_versions, 1) if kind == "latest" else math.inf
        serving: set[int] = set()
        for number in sorted(numbers, reverse=True):
            if len(serving) < most and self._ensure(name, number, found[number]):
                serving.add(number)
        # While every wanted version is damaged, the old ones stay.
        if serving or not numbers:
            self._unload_all_but(name, serving)
        if not numbers:
            raise Error(f"No versions of servable {name} found under base path {base}")
        self._complaints.pop(name, None)

    def _ensure(self, name: str, number: int, path: str) -> bool:
        """Loads the version unless it is loaded, or failed before and is not due for a retry."""
        old = self.versions.get(name, {}).get(number, Version(path))
        if old.servable and old.path == path:
            return True
        files = _files(path) if paths.is_folder(path) else None
        failures = old.failures if files == old.files else 0
        due = old.failed_at + self._flags.load_retry_interval_micros / 1e6
        if failures > self._flags.max_num_load_retries or (failures and time.monotonic() < due):
            return bool(old.servable)
        if not old.servable:
            self._set(name, number, Version(path, error=old.error))
        try:
            servable, verdict = self.loader.load(name, number, path)
            if _files(path) != files:
                raise Error(f"{path} changed while it was being loaded")
        except Exception as error:  # whatever is wrong with one version, the others must serve on
            text = str(error) if isinstance(error, Error) else repr(first_line(error))
            log.error("%s version %d cannot be loaded: %s", name, number, text)
            failed = old if old.servable else Version(path, "END")
            changes = {"failures": failures + 1, "failed_at": time.monotonic(), "files": files}
            self._set(name, number, dataclasses.replace(failed, error=text, **changes))  # type: ignore[arg-type]
            return bool(old.servable)
        self._set(name, number, Version(path, "AVAILABLE", servable, verdict))
        is_fallback = verdict.reason in ("differs", "slower", "unchecked", "failed")
        graph = "rewritten" if servable.is_rewritten else "stock"
        (log.warning if is_fallback else log.info)(
            "%s version %d serves the %s graph: %s", name, number, graph, verdict.text
        )
        _release_memory()
        return True

    def _set(self, name: str, number: int, version: Version) -> None:
        """Keeps a model's versions in order from the newest, in which requests look at them."""
        versions = dict(sorted({**self.versions.get(name, {}), number: version}.items())[::-1])
        ended = [n for n, each in versions.items() if each.state == "END" and n != number]
        for each in ended[_MOST_ENDED:]:
            del versions[each]
        self.versions = {**self.versions, name: versions}

    def _unload_all_but(self, name: str, kept: set[int]) -> None:
        loaded = {n: v.path for n, v in self.versions.get(name, {}).items() if v.servable}
        for number in loaded.keys() - kept:
            self._set(name, number, Version(loaded[number], "END"))
            log.info("%s version %d is unloaded", name, number)
            _release_memory()


def _release_memory() -> None:
    """A graph is full of reference cycles, and glibc keeps what is freed unless it is asked."""
    gc.collect()
    if trim := getattr(ctypes.pythonapi, "malloc_trim", None):
        trim(0)
