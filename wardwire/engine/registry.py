"""Finding models, and pairing each with a bundle that suits it."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Literal, TypeAlias

import numpy as np
from pydantic import ValidationError

from wardwire.engine.config import FILE_NAME, Config, faults
from wardwire.engine.connections import SiteError
from wardwire.mappings.catalogue import Catalogue
from wardwire.models import profiles
from wardwire.models.bundle import Bundle, BundleError, Provenance, Trained
from wardwire.models.contract import Example, Model

Mode: TypeAlias = Literal["live", "shadow", "stopped"]
_MOST_PROFILED = 20_000


@dataclass(frozen=True)
class Deployment:
    model: Model
    bundle: Bundle | None  # without one, a replay gives features only
    mode: Mode  # in shadow, results are stored and not sent
    track: str = ""  # a candidate keeps decisions of its own, apart from those of the bundle in use


def installed_models(config: Config) -> dict[str, Model]:
    """Each under its own name, and again under each further name whose settings say `use = "that name"`."""
    types = {point.name: point.load() for point in entry_points(group="wardwire.models")}
    models, problems = {}, []
    for name in sorted({*types, *config.models}):
        settings = dict(config.models.get(name, {}))
        kind = str(settings.pop("use", name))
        if kind not in types or not name.isidentifier():
            problems.append(
                f"{FILE_NAME}: models.{name}: no such model; those installed are {', '.join(sorted(types))}"
            )
            continue
        if "timezone" in types[kind].settings_type.model_fields:
            settings.setdefault("timezone", config.timezone or "UTC")
        try:
            models[name] = types[kind](name, settings)
        except ValidationError as error:
            problems += faults(error, FILE_NAME, "models", name)
    if problems:
        raise SiteError("\n".join(problems))
    return models


def _units(model: Model, catalogue: Catalogue) -> dict[str, str]:
    names = sorted((model.inputs.recent | model.inputs.lasting) & catalogue.concepts.keys())
    return {name: catalogue.concepts[name].unit for name in names}


def _feature_names(model: Model) -> dict[str, list[str]]:
    return {array: list(names) for array, names in model.feature_names.items()}


def make_bundle(
    model: Model, catalogue: Catalogue, trained: Trained, examples: Sequence[Example], **provenance: object
) -> Bundle:
    counts = {
        "patients": len({example.patient for example in examples}),
        "examples": len(examples),
        "events": len({example.episode for example in examples if example.label}),
    }
    rows = np.stack([profiles.latest(example.arrays) for example in examples[:: 1 + len(examples) // _MOST_PROFILED]])
    return Bundle.of(
        trained,
        model=model.name,
        feature_version=model.feature_version,
        feature_names=_feature_names(model),
        units=_units(model, catalogue),
        catalogue_version=catalogue.version,
        provenance=Provenance.model_validate(provenance | counts),
        reference=profiles.profile(profiles.flat_names(model.feature_names), rows),
    )


def check_suits(model: Model, bundle: Bundle, catalogue: Catalogue) -> None:
    """Raise BundleError unless the bundle was trained on exactly the features that the model now makes."""
    manifest, name = bundle.manifest, f"bundle {bundle.id}"
    if manifest.model != model.name:
        raise BundleError(f"{name} is for {manifest.model}, not {model.name}")
    if manifest.feature_version != model.feature_version or manifest.feature_names != _feature_names(model):
        raise BundleError(
            f"{name} was trained on other features (version {manifest.feature_version}) than {model.name} makes "
            f"(version {model.feature_version}); train it again"
        )
    if changed := [
        concept for concept, unit in _units(model, catalogue).items() if manifest.units.get(concept) != unit
    ]:
        raise BundleError(f"{name} was trained without {', '.join(changed)}, or with other units; train it again")


def check_may_go_live(bundle: Bundle) -> None:
    """At a production site."""
    if bundle.manifest.provenance.origin in ("simulator", "test"):
        data = "simulated patients" if bundle.manifest.provenance.origin == "simulator" else "a test site's data"
        raise BundleError(f"bundle {bundle.id} was trained on {data}, and cannot be live at a production site")
