"""Run the default suite on each wrong backend up to its first failure, and print that as JSON."""

import json

from mpicoll.conformance.catalogue import select
from mpicoll.conformance.outputs import Outputs
from mpicoll.conformance.results import Options
from mpicoll.conformance.suite import Suite
from tests.backends.wrong import WRONG

for name, (call, case, fault) in WRONG.items():
    with Suite(Options(name.lower()), Outputs("cut-short"), None) as suite:
        results = map(suite.run, suite.plan(select(calls=[call])))
        first = next((result for result in results if result.status == "failed"), None)
        if suite.rank == 0:
            found = first and [first.name, "\n".join(map(str, first.faults))]
            print(json.dumps([name, found, [case, fault]]), flush=True)
