"""The elements of FHIR R4 that we read. Everything else in a resource is passed over unparsed.

The views are tolerant: where R4 says "required", the reader decides whether it can do without.
"""

from msgspec import Raw, Struct, field


class View(Struct, rename="camel", gc=False, frozen=True):
    pass


class Coding(View, frozen=True):
    system: str | None = None
    code: str | None = None
    display: str | None = None


class Concept(View, frozen=True):
    coding: tuple[Coding, ...] = ()
    text: str | None = None

    def has(self, *codes: str) -> bool:
        return any(coding.code in codes for coding in self.coding)

    @property
    def label(self) -> str | None:
        displays = (coding.display for coding in self.coding if coding.display)
        return self.text or next(displays, None) or next((coding.code for coding in self.coding), None)


class Period(View, frozen=True):
    start: str | None = None
    end: str | None = None


class Identifier(View, frozen=True):
    use: str | None = None
    type: Concept = Concept()
    system: str | None = None
    value: str | None = None


class Reference(View, frozen=True):
    reference: str | None = None
    type: str | None = None
    identifier: Identifier | None = None
    display: str | None = None


class Quantity(View, frozen=True):
    value: float | None = None
    comparator: str | None = None
    unit: str | None = None
    code: str | None = None


class Range(View, frozen=True):
    low: Quantity = Quantity()
    high: Quantity = Quantity()


class Ratio(View, frozen=True):
    numerator: Quantity = Quantity()
    denominator: Quantity = Quantity()


class Meta(View, frozen=True):
    version_id: str | None = None
    last_updated: str | None = None
    security: tuple[Coding, ...] = ()
    tag: tuple[Coding, ...] = ()


class Header(View, frozen=True):
    resource_type: str = ""
    id: str | None = None
    meta: Meta = Meta()


class Resource(Header, frozen=True):
    identifier: tuple[Identifier, ...] = ()
    contained: tuple[Raw, ...] = ()
    status: str = ""


class Clinical(Resource, frozen=True):
    subject: Reference = Reference()
    encounter: Reference = Reference()
    code: Concept = Concept()


class Component(Clinical, frozen=True):
    """Also the base of Observation, which holds a value in the same way."""

    value_quantity: Quantity | None = None
    value_codeable_concept: Concept | None = None
    value_string: str | None = None
    value_integer: int | None = None
    value_boolean: bool | None = None
    value_range: Range | None = None
    value_ratio: Ratio | None = None
    value_period: Period | None = None
    value_date_time: str | None = None
    value_time: str | None = None
    value_sampled_data: Raw = Raw()
    data_absent_reason: Concept | None = None
    interpretation: tuple[Concept, ...] = ()


class Observation(Component, frozen=True):
    effective_date_time: str | None = None
    effective_instant: str | None = None
    effective_period: Period = Period()
    issued: str | None = None
    specimen: Reference = Reference()
    based_on: tuple[Reference, ...] = ()
    component: tuple[Component, ...] = ()


class DiagnosticReport(Observation, frozen=True):
    specimen: tuple[Reference, ...] = ()  # type: ignore[assignment]
    result: tuple[Reference, ...] = ()
    conclusion: str | None = None


class Dosage(View, frozen=True):
    route: Concept = Concept()
    dose: Quantity = Quantity()


class MedicationUse(Clinical, frozen=True):
    """A MedicationAdministration or a MedicationRequest."""

    medication_codeable_concept: Concept = Concept()
    medication_reference: Reference = Reference()
    context: Reference = Reference()
    effective_date_time: str | None = None
    effective_period: Period = Period()
    authored_on: str | None = None
    do_not_perform: bool = False
    dosage: Dosage = Dosage()


class Ingredient(View, frozen=True):
    item_codeable_concept: Concept = Concept()
    item_reference: Reference = Reference()


class Medication(Clinical, frozen=True):
    ingredient: tuple[Ingredient, ...] = ()


class Specimen(Resource, frozen=True):
    type: Concept = Concept()
    accession_identifier: Identifier = Identifier()


class Location(Resource, frozen=True):
    name: str | None = None


class Name(View, frozen=True):
    use: str | None = None
    family: str | None = None
    given: tuple[str | None, ...] = ()


class PatientLink(View, frozen=True):
    other: Reference = Reference()
    type: str = ""


class Extension(View, frozen=True):
    url: str = ""
    value_coding: Coding = Coding()
    extension: "tuple[Extension, ...]" = ()


class Address(View, frozen=True):
    use: str | None = None
    postal_code: str | None = None


class Patient(Resource, frozen=True):
    extension: tuple[Extension, ...] = ()
    address: tuple[Address, ...] = ()
    marital_status: Concept = Concept()
    name: tuple[Name, ...] = ()
    gender: str | None = None
    birth_date: str | None = None
    deceased_boolean: bool | None = None
    deceased_date_time: str | None = None
    link: tuple[PatientLink, ...] = ()


class Stay(View, frozen=True):
    location: Reference = Reference()
    status: str = ""
    period: Period = Period()


class Hospitalization(View, frozen=True):
    discharge_disposition: Concept = Concept()


class Encounter(Clinical, frozen=True):
    class_: Coding = field(name="class", default=Coding())
    type: tuple[Concept, ...] = ()
    period: Period = Period()
    location: tuple[Stay, ...] = ()
    hospitalization: Hospitalization = Hospitalization()
    part_of: Reference = Reference()


class Procedure(Clinical, frozen=True):
    performed_date_time: str | None = None
    performed_period: Period = Period()


class Condition(Clinical, frozen=True):
    clinical_status: Concept = Concept()
    verification_status: Concept = Concept()
    category: tuple[Concept, ...] = ()
    onset_date_time: str | None = None
    onset_period: Period = Period()
    abatement_date_time: str | None = None
    recorded_date: str | None = None


class ServiceRequest(Clinical, frozen=True):
    intent: str = ""
    priority: str | None = None
    do_not_perform: bool = False
    authored_on: str | None = None
    occurrence_date_time: str | None = None
    specimen: tuple[Reference, ...] = ()


class Participant(View, frozen=True):
    actor: Reference = Reference()


class Appointment(Clinical, frozen=True):
    service_type: tuple[Concept, ...] = ()
    specialty: tuple[Concept, ...] = ()
    appointment_type: Concept = Concept()
    start: str | None = None
    end: str | None = None
    created: str | None = None
    participant: tuple[Participant, ...] = ()


class Request(View, frozen=True):
    method: str = ""
    url: str = ""


class Entry(View, frozen=True):
    full_url: str | None = None
    resource: Raw = Raw()
    request: Request = Request()


class Bundle(Header, frozen=True):
    type: str = ""
    timestamp: str | None = None
    entry: tuple[Entry, ...] = ()
