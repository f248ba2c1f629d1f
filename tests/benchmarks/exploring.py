"""One exhaustive exploration of so many parallel bookings, in a process of its own."""

import json
import sys
from time import process_time

from relayer_sagas.testing import explore
from tests.benchmarks.memory import peak_mebibytes
from tests.testing import trips

if __name__ == "__main__":
    app = trips.travel_agency(*("flight", "hotel", "car", "guide", "boat")[: int(sys.argv[1])])
    began = process_time()
    report = explore(app, [trips.Requested(1)], trips.all_or_nothing, trips.REPLIES, max_states=10**6)
    seconds = process_time() - began
    assert report.exhaustive, report
    print(json.dumps({"states": report.states, "cpu_seconds": round(seconds, 1), "peak_mb": peak_mebibytes()}))
