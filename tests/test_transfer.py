import re

from tests.processes import new_site, run


def test_each_scheme_of_transfer_runs_from_the_command_line(tmp_path):
    for name, system, form in (("here", "b-epic", "fhir"), ("there", "a-centricity", "hl7")):
        site = new_site(tmp_path / name)
        feed = run(
            "simulate", "--system", system, "--patients", 180, "--format", form, "--map", site / "maps/codes.csv"
        )
        (tmp_path / f"{name}.txt").write_text(feed.stdout)
        run("ingest", tmp_path / f"{name}.txt", "--site", site)
    here = ("--site", tmp_path / "here", "--jobs", 1)
    trained = run("train", "ileus", "--with", tmp_path / "there", "--source-indicator", *here).stdout
    assert re.search(r"^bundle \w{12}", trained, re.M)
    table = run("compare", "ileus", "--with", tmp_path / "there", *here).stdout
    schemes = ("Local", "Instance", "Brute force", "Parameter", "All sites, with a source indicator", "Lasso", "Random")
    assert [name for name in schemes if name not in table] == []
