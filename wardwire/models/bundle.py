"""A trained model on disk: a manifest, an ONNX graph to serve, and safetensors weights to train on from.

Nothing in a bundle is code or a pickle. Its id is the hash of its manifest, which holds the hash of each file.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import Field, ValidationError

from wardwire.settings import Section

MANIFEST, NETWORK, WEIGHTS = "manifest.json", "network.onnx", "weights.safetensors"
STARTERS = Path(__file__).parent / "starters"


class BundleError(Exception):
    pass


class Provenance(Section):
    origin: Literal["simulator", "public", "test", "site"]
    description: str
    seed: int
    patients: int
    examples: int
    events: int
    parent: str = ""  # the bundle that it was started from
    map_version: str = ""


class Profile(Section):
    """One feature, as it was in training."""

    missing: float
    low: float  # the 1st percentile
    high: float  # the 99th
    deviation: float  # 0 for a flag
    edges: list[float]
    shares: list[float]  # of the values that are present, between the edges


class Manifest(Section):
    format: Literal[1] = 1
    model: str
    feature_version: int
    feature_names: dict[str, list[str]]
    units: dict[str, str]  # of each concept that it takes
    catalogue_version: str
    provenance: Provenance
    parameters: dict[str, float]  # learned outside the network, such as a threshold
    metrics: dict[str, float]
    reference: dict[str, Profile]
    files: dict[Annotated[str, Field(pattern=r"^[a-z_]+\.(onnx|safetensors)$")], str]  # SHA-256


@dataclass(frozen=True)
class Trained:
    files: Mapping[str, bytes]
    parameters: Mapping[str, float] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)


class Bundle:
    def __init__(self, manifest_json: bytes, files: Mapping[str, bytes]) -> None:
        self.id = hashlib.sha256(manifest_json).hexdigest()[:12]
        self.manifest = Manifest.model_validate_json(manifest_json)
        self.files = {**files, MANIFEST: manifest_json}
        self._sessions: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """For a worker process, which loads the network for itself."""
        return Bundle, (self.files[MANIFEST], {name: it for name, it in self.files.items() if name != MANIFEST})

    @classmethod
    def of(cls, trained: Trained, **described: Any) -> "Bundle":
        hashes = {name: hashlib.sha256(content).hexdigest() for name, content in trained.files.items()}
        fields = {"parameters": trained.parameters, "metrics": trained.metrics, "files": hashes}
        return cls(
            Manifest.model_validate(described | fields).model_dump_json(indent=1).encode() + b"\n", trained.files
        )

    @classmethod
    def load(cls, folder: Path, expected_id: str | None = None) -> "Bundle":
        try:
            manifest_json = (folder / MANIFEST).read_bytes()
            manifest = Manifest.model_validate_json(manifest_json)
            bundle = cls(manifest_json, {name: (folder / name).read_bytes() for name in manifest.files})
        except OSError as error:
            raise BundleError(f"{error.filename}: {error.strerror}") from None
        except ValidationError as error:
            fault = error.errors()[0]
            raise BundleError(f"{folder / MANIFEST}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
        if expected_id not in (None, bundle.id):
            raise BundleError(f"{folder / MANIFEST} is damaged: it has changed since bundle {expected_id} was stored")
        for name, expected in manifest.files.items():
            if hashlib.sha256(bundle.files[name]).hexdigest() != expected:
                raise BundleError(f"{folder / name} is damaged: its SHA-256 is not the one in {MANIFEST}")
        return bundle

    def save(self, folder: Path) -> None:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # The manifest is written last, so that a folder that has one is whole.
        for name, content in self.files.items():
            (folder / name).write_bytes(content)

    def load_networks(self) -> None:
        for name in self.files:
            if name.endswith(".onnx"):
                self._session(name)

    def _session(self, name: str) -> Any:
        if name not in self._sessions:
            import onnxruntime

            onnxruntime.disable_telemetry_events()
            options = onnxruntime.SessionOptions()
            # The networks are small. One thread is faster, and adds in the same order every time.
            options.intra_op_num_threads = options.inter_op_num_threads = 1
            options.log_severity_level = 3
            self._sessions[name] = onnxruntime.InferenceSession(self.files[name], options, ["CPUExecutionProvider"])
        return self._sessions[name]

    def outputs(self, network: str = NETWORK, /, **inputs: NDArray[np.float32]) -> list[NDArray[np.float32]]:
        return list(self._session(network).run(None, inputs))

    def run(self, **inputs: NDArray[np.float32]) -> NDArray[np.float32]:
        return self.outputs(**inputs)[0]

    @cached_property
    def weights(self) -> dict[str, NDArray[Any]]:
        return safetensors.numpy.load(self.files[WEIGHTS])

    @property
    def caveat(self) -> str:
        """For the end of each result's text."""
        is_simulated = self.manifest.provenance.origin == "simulator"
        return " This model was trained on simulated patients, and is not for clinical use." if is_simulated else ""
