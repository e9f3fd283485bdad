"""Finding models, and pairing each with a bundle that suits it."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Literal, TypeAlias

from pydantic import ValidationError

from wardwire.engine.config import FILE_NAME, Config, SiteError, faults
from wardwire.mappings.catalogue import Catalogue
from wardwire.models.bundle import Bundle, BundleError, Provenance, Trained
from wardwire.models.contract import Example, Model

Mode: TypeAlias = Literal["live", "shadow"]


@dataclass(frozen=True)
class Deployment:
    model: Model
    bundle: Bundle
    mode: Mode  # in shadow, results are stored and not sent


def installed_models(config: Config) -> dict[str, Model]:
    types = {point.name: point.load() for point in entry_points(group="wardwire.models")}
    problems = [f"{FILE_NAME}: models.{name}: no such model is installed" for name in config.models.keys() - types]
    models = {}
    for name in sorted(types):
        try:
            models[name] = types[name](config.models.get(name))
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
    return Bundle.of(
        trained,
        model=model.name,
        feature_version=model.feature_version,
        feature_names=_feature_names(model),
        units=_units(model, catalogue),
        catalogue_version=catalogue.version,
        provenance=Provenance.model_validate(provenance | counts),
    )


def deploy(model: Model, bundle: Bundle, mode: Mode, catalogue: Catalogue, *, is_test: bool) -> Deployment:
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
        raise BundleError(f"{name} was trained with other units for {', '.join(changed)}; train it again")
    if mode == "live" and not is_test and manifest.provenance.origin == "simulator":
        raise BundleError(f"{name} was trained on simulated patients, and cannot be live at a production site")
    return Deployment(model, bundle, mode)
