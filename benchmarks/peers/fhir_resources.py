"""fhir.resources validates each line of a folder's .ndjson.gz files."""

import gzip
import json
import sys
from pathlib import Path

from fhir.resources.R4B import get_fhir_model_class

for path in sorted(Path(sys.argv[1]).glob("*.ndjson.gz")):
    for document in map(json.loads, gzip.decompress(path.read_bytes()).splitlines()):
        get_fhir_model_class(document["resourceType"]).model_validate(document)
