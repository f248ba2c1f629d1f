from pathlib import Path

import examples.booking


def test_the_booking_passes_its_audit(processes, server_url):
    demonstration = processes.python("-m", "examples.booking", env={"BOOKING_URL": server_url})
    assert demonstration.wait(90) == 0, demonstration.output
    assert "The hotel could not be booked" in demonstration.output


def test_the_booking_is_short():
    text = Path(examples.booking.__file__).with_name("flow.py").read_text()
    assert len([line for line in text[text.index("class Trip(") :].splitlines() if line.strip()]) <= 35


def test_the_payout_run_passes_its_audit(processes):
    demonstration = processes.python("-m", "examples.payouts")
    assert demonstration.wait(110) == 0, demonstration.output
    assert "Run 2 is rejected" in demonstration.output
