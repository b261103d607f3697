"""Making these backends visible to a job, as an installed package's entry points would."""

import os

from tests.harness.jobs import ROOT

EXAMPLE = ROOT / "examples" / "plugin"


def environment(folder, entry_points):
    """The variables under which a job finds `entry_points`, a dict of name to module:class."""
    info = folder / "faulty-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1.0\n")
    lines = [f"{name} = {value}" for name, value in entry_points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[mpicoll.backends]", *lines]))
    return {"PYTHONPATH": os.pathsep.join(map(str, [folder, EXAMPLE, ROOT]))}


def classes_of(module):
    """Entry points for the classes of a module here, which is read and not imported."""
    lines = (ROOT / "tests" / "backends" / f"{module}.py").read_text().splitlines()
    names = [line.split()[1].partition("(")[0] for line in lines if line.startswith("class ")]
    return {name.lower(): f"tests.backends.{module}:{name}" for name in names}
