import daqmill
from daqmill.runs.formatting import duration_text, quantity_text


def test_the_report_of_a_run_without_events_counts_its_timeslices(tmp_path):
    sources = {"a": {"format": "simulator", "events": 5000}}
    run = daqmill.run({"output": tmp_path, "build": {"by": "time"}, "sources": sources})
    built = run.summary["levels"]["timeslice"]["built"]
    assert f"timeslices built</span><b>{built}</b>" in (run.folder / "report.html").read_text()


def test_figures_are_short_and_keep_their_size():
    assert [quantity_text(v, "Hz") for v in (0, 0.5, 999.4, 999.6, 12_345_678)] == [
        "0 Hz",
        "0.5 Hz",
        "999 Hz",
        "1 kHz",
        "12.3 MHz",
    ]
    assert [duration_text(s) for s in (2.34, 61, 7300)] == ["2.3 s", "1 min 1 s", "2 h 1 min"]
