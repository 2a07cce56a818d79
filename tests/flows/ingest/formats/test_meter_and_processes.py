import pytest

from flows.errors import InputError
from flows.ingest.formats.catalogue import read_catalogue
from flows.ingest.formats.meter import MeterLog, read_meter
from flows.ingest.formats.processes import read_processes
from flows.ingest.formats.processes_cpu import read_cpu
from flows.ingest.tables.times import TimeBase, TimeFormat


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, name="file.csv"):
        (tmp_path / name).write_text(text.replace("/ ", "\n") + "\n")
        return tmp_path / name

    return write_text


def list_intervals(meter):
    origin_s = meter.start_s[0]
    return [
        tuple(round(float(x), 3) for x in row)
        for row in zip(meter.start_s - origin_s, meter.seconds, meter.watts, strict=True)
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("time,watts/ 0,5/ 1,6/ 3,7", [(0, 1, 5), (1, 2, 6), (3, 1.5, 7)]),
        ("time,power_kw/ 2,3/ 1,2/ 0,1/ 60,4/ 2,3", [(0, 1, 1e3), (1, 1, 2e3), (2, 1, 3e3), (60, 1, 4e3)]),
        ("0,5/ 1,6", [(0, 1, 5), (1, 1, 6)]),
        ("time,energy_wh/ 0,10/ 60,11/ 180,15", [(0, 60, 60), (60, 120, 120)]),
        ("time,energy_j/ 0,0/ 1,0/ 2,10/ 3,10/ 4,40", [(0, 2, 5), (2, 2, 15)]),
        ("time,energy_j/ 0,80/ 1,90/ 2,5/ 3,25", [(0, 1, 10), (2, 1, 20)]),
        ("time,energy_uj,max_energy_range_uj/ 0,8e6,1e7/ 1,9e6,1e7/ 2,2e6,1e7", [(0, 1, 1), (1, 1, 3)]),
        ("time,energy_j,interval_s/ 0,10,2/ 2,6,1/ 5,8,1", [(0, 2, 5), (2, 1, 6), (5, 1, 8)]),
        ("time,device,watts/ 0,a,1/ 0,b,10/ 1,a,2/ 1,b,20", [(0, 1, 11), (1, 1, 22)]),
        ("time,pdu,watts/ 0,a,1/ 0.5,b,10/ 1,a,1/ 1.5,b,10", [(0, 1, 11), (1, 1, 11)]),
        (
            "time,host,gpu,watts/ " + "/ ".join(f"{t},{h},{g},{g + 1}" for t in (0, 1) for h in "ab" for g in (0, 1)),
            [(0, 1, 6), (1, 1, 6)],
        ),
        ("index,time,device,watts/ 0,0,a,1/ 1,1,a,2/ 0,0,b,10/ 1,1,b,20", [(0, 1, 11), (1, 1, 22)]),
        ("index,time,watts/ 0,0,1/ 1,1,2/ 2,2,3/ 3,3,4", [(0, 1, 1), (1, 1, 2), (2, 1, 3), (3, 1, 4)]),
        ("time,metric_id,value/ 0,pdu_power_watt,5/ 0,temp,40/ 1,pdu_power_watt,6/ 1,temp,41", [(0, 1, 5), (1, 1, 6)]),
    ],
)
def test_meter_variants_give_expected_intervals(write_file, text, expected):
    assert list_intervals(read_meter(MeterLog(meter=write_file(text))).meter) == expected


@pytest.mark.parametrize("indexed", [True, False])
def test_nvidia_smi_gpus_are_summed(write_file, indexed):
    rows = [f"timestamp, {'index, ' if indexed else ''}power.draw [W], power.limit [W]"]
    for second in range(6):
        for gpu, watts in enumerate(["60.50 W", "[N/A]" if second == 3 else "200.00 W"]):
            rows.append(f"2026/07/14 08:12:0{second}.10{gpu}, {f'{gpu}, ' if indexed else ''}{watts}, 300.00 W")
    meter_data = read_meter(MeterLog(meter=write_file("\n".join(rows))))
    assert meter_data.meter.watts == pytest.approx([260.5] * 6)
    assert any("2 devices" in note for note in meter_data.notes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,watts/ 0,5/ 1,-6", "line 3.*below zero"),
        ("time,watts/ 0,5", "at least two"),
        ("time,watts/ 0,5/ 0,9/ 1,5/ 1,9", "line 3.*two devices"),
        ("time,cpu_power_w,gpu_power_w/ 0,1,2/ 1,1,2", "as meter_column also"),
        ("time,rail,watts/ " + "/ ".join(f"{t},{'xy'[t % 2]},5" for t in range(8)), "'rail' alternate"),
        ("time,temperature/ 0,1/ 1,1", "no column 'watts'"),
        ("time,energy_j/ 0,5/ 1,3/ 2,6/ 3,2/ 4,5/ 5,1", "interval_s"),
        ("time,watts/ 0,1e300/ 1,1", "line 2.*exceeds the maximum plausible power"),
    ],
)
def test_invalid_meter_error_names_cause(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_meter(MeterLog(meter=write_file(text)))


def test_public_meter_logs_load(shared):
    directory = shared / "data/meter"
    gpu = read_meter(MeterLog(meter=directory / "nvidia-smi_a100_burst.csv")).meter
    assert (gpu.watts[0], gpu.end_s[-1] - gpu.start_s[0]) == (64.07, pytest.approx(56, abs=1))
    wall = read_meter(MeterLog(meter=directory / "grid5000/corun_is_mg/kwollect-scaphandre_scaphandre.csv")).meter
    assert (wall.step_s, wall.watts[:2].tolist()) == (1, [1173.764, 1175.865])


def load_processes(write_file, text):
    return read_processes(write_file(text, "processes.csv"), TimeFormat(), TimeBase(), 100.0)


def test_slurm_steps_and_pending_jobs_are_dropped(write_file):
    process_list = load_processes(
        write_file, "JobID|JobName|Start|End/ 7|sim|0|10/ 7.batch|batch|0|10/ 8|x|None|None/ 9|007|5|Unknown"
    )
    assert (process_list.ids.tolist(), process_list.processes.programs) == (["7", "9"], ["sim", "007"])
    assert process_list.processes.end_s.tolist() == [10, 100]
    assert len(process_list.notes) == 3


@pytest.mark.parametrize(
    "text",
    [
        'JobID|JobName|Start|End/ 7|"a|b|0|10/ 7.batch|batch|0|10',
        'JobID  JobName Start End/ ------ ------- ----- ---/ 7         "a|b     0  10/ 7.bat+   batch     0  10',
    ],
)
def test_process_list_accepts_sacct_layouts(write_file, text):
    process_list = load_processes(write_file, text)
    assert (process_list.ids.tolist(), process_list.processes.programs) == (["7"], ['"a|b'])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("process,start,end/ a,5,4", "line 2.*before its start"),
        ("process,start,end/ a,0,5/ b,0,1/ a,4,9", "line 4.*overlapping lifetimes"),
        ("process,start,end/ a,2027-01-01 10:00,2027-01-01 11:00", "contains dates"),
        ("process,start/ a,0", "no column 'end'"),
    ],
)
def test_invalid_process_list_error_names_cause(write_file, text, message):
    with pytest.raises(InputError, match=message):
        load_processes(write_file, text)


def load_cpu_rows(write_file, text, lifetimes="pid,program,start,end/ 7,a,0,3/ 7,b,3,20"):
    cpu, notes = read_cpu(write_file(text), TimeFormat(), load_processes(write_file, lifetimes))
    return list(zip(cpu.process, cpu.start_s, cpu.end_s, cpu.cpu_s, strict=True)), notes


def test_reused_pid_cpu_time_matches_lifetime(write_file):
    rows, notes = load_cpu_rows(write_file, "time,pid,cpu_seconds/ 1,7,0.5/ 2,7,0.25/ 3,7,1/ 9,7,2/ 9,8,1")
    assert rows == [(0, 1, 2, 0.5), (0, 2, 3, 0.25), (1, 3, 4, 1), (1, 9, 10, 2)]
    assert "unlisted" in notes[0]


def test_cumulative_cpu_time_is_detected(write_file):
    totals = "/ ".join(f"{time},7,{100 + 2 * time}" for time in range(4, 11))
    rows, notes = load_cpu_rows(write_file, f"time,pid,cpu_seconds/ {totals}")
    assert rows == [(1, time, time + 1, 2) for time in range(4, 10)]
    assert "running total" in notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,pid,cpu_seconds/ 1,9,1/ 2,9,1", "same ids"),
        ("time,pid,cpu_seconds/ 1,7,1/ 1,7,2", "line 3.*is duplicated"),
        ("time,pid,cpu_seconds/ 50,7,1/ 51,7,1", "during its lifetime"),
        ("time,pid,cpu [%]/ 1,7,50/ 2,7,50", "unit"),
    ],
)
def test_invalid_cpu_log_error_names_cause(write_file, text, message):
    with pytest.raises(InputError, match=message):
        load_cpu_rows(write_file, text)


def test_catalogue_unescapes_names_and_rejects_conflicts(write_file):
    assert read_catalogue(write_file("program,power_kw/ '-bash,0.5/ NA,0"))[0] == {"-bash": 500, "NA": 0}
    with pytest.raises(InputError, match=r"line 3.*is duplicated"):
        read_catalogue(write_file("program,watts/ a,1/ a,2"))
