"""`jaxdsp correlate` and `jaxdsp beamform`, from files to files."""

import signal
import sys

import numpy as np
import pytest
from channelize_oracle import spectra
from recordings import read_filterbank, write_dada, write_guppi

import jaxdsp
from jaxdsp import cli, io
from jaxdsp.cli import _report
from jaxdsp.io import _reduce
from operations.correlate import visibilities
from support import as_complex, assert_close, int8

SITE = (34.2, -107.6, 2130.0)
POSITIONS = np.array([[0, 0, 0], [7.3, 1.1, 0.2], [-3.9, 9.4, 0], [2.2, -11.8, -0.4], [-13.1, -4.6, 0.1]])
CABLES_NS = np.array([0, 11.5, 3.25, 40, 27])
CRAB = (83.633, 22.014)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in a folder of its own, and returns the lines that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        assert cli.main(command.split()) == status, capsys.readouterr().err
        return capsys.readouterr().err.splitlines()

    return run


@pytest.fixture
def voltages(rng, tmp_path):
    voltages = int8(rng, 3, 1200, 2, 2, 2)
    write_guppi(tmp_path / "a.raw", voltages, 200)
    return voltages


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(_reduce, "CHUNK_BYTES", {"gpu": 2**12})


@pytest.fixture
def astropy():
    """With no downloads: its own tables cover these dates."""
    iers = pytest.importorskip("astropy.utils.iers", reason="needs the uvh5 extra")
    with iers.conf.set_temp("auto_download", False):
        yield sys.modules["astropy"]


@pytest.fixture
def pyuvdata(astropy):
    return pytest.importorskip("pyuvdata", reason="needs the uvh5 extra")


def windows(x, length):
    return [x[:, start : start + length] for start in range(0, x.shape[1], length)]


@pytest.mark.parametrize("integrate", [7, 500, 10**9])
def test_every_sample_is_in_an_integration(run, voltages, small_chunks, integrate):
    run(f"correlate a.raw -o a.npz --integrate {integrate}")
    saved, pieces = np.load("a.npz"), windows(voltages, integrate)
    assert saved["visibilities"].dtype == np.complex64
    assert_close(saved["visibilities"], np.stack([visibilities(piece) for piece in pieces]))
    assert saved["counts"].tolist() == [piece.shape[1] for piece in pieces]
    assert (saved["frequencies"].tolist(), saved["start_unix"]) == ([99e6, 100e6, 101e6], 1719509547)
    assert saved["times"][-1] == pytest.approx((1200 - saved["counts"][-1] / 2) * 1e-6)


def test_a_missing_block_and_some_channels(run, voltages, tmp_path):
    write_guppi(tmp_path / "a.raw", voltages, 200, lose=[2])
    warning, summary = run("correlate a.raw -o a.npz --seconds 3e-4 --channels 1:")
    assert "a.raw: 200 of 1200 samples are missing" in warning and "times real time" in summary
    voltages[:, 400:600] = 0
    assert_close(np.load("a.npz")["visibilities"], np.stack([visibilities(x) for x in windows(voltages[1:], 300)]))
    assert np.load("a.npz")["counts"].tolist() == [300, 100, 300, 300]


def test_the_puppi_sample(run):
    path = pytest.importorskip("baseband.data", reason="needs baseband's sample files").SAMPLE_PUPPI
    assert "CHAN_BW" in run(f"correlate {path} -o a.npz")[0]
    total = np.load("a.npz")["visibilities"].astype(complex).sum((0, 1))[:, 0, :, 0]
    assert (total[0, 0], total[1, 1], total[0, 1]) == (5358006, 6942881, 111329 - 113296j)
    assert np.load("a.npz")["counts"].tolist() == [250] * 15 + [154]


def test_fine_channels_across_a_missing_block(run, voltages, tmp_path):
    write_guppi(tmp_path / "a.raw", voltages, 200, lose=[2])
    run("correlate a.raw -o a.npz --fine-channels 8 --taps 4 --integrate 100")
    valid = (np.arange(1200) // 200 != 2)[:, None, None]
    fine, good = zip(*(spectra(x, jaxdsp.filter_taps(4, 8), real=False, valid=valid) for x in voltages), strict=True)
    expected = np.stack([visibilities(x) for x in windows(np.concatenate(fine), 100)])
    assert_close(np.load("a.npz")["visibilities"], expected, 1e-6)
    assert np.load("a.npz")["counts"].tolist() == [good[0][:100, 0, 0].sum(), 47] == [72, 47]


@pytest.mark.parametrize(
    ("real", "keys", "cycles", "megahertz"),
    [
        (False, {}, -0.25, 99.75),
        (False, {"BW": -1}, -0.25, 100.25),
        (False, {"DSB": 0}, -0.25, 100.25),
        (True, {}, 0.125, 99.75),
        (True, {"BW": -1}, 0.125, 100.25),
    ],
)
def test_a_tone_has_its_frequency_on_the_sky(run, tmp_path, real, keys, cycles, megahertz):
    tone = np.rint(100 * np.exp(2j * np.pi * cycles * np.arange(512))).view(float).reshape(1, -1, 1, 1, 2).astype("i1")
    write_dada(tmp_path / "a.dada", tone[..., 0] if real else tone, **keys)
    run("correlate a.dada -o a.npz --fine-channels 8")
    saved = np.load("a.npz")
    assert saved["frequencies"][abs(saved["visibilities"]).argmax()] == megahertz * 1e6


def source(tmp_path, rng, direction, width, samples=64, **keys):
    """Records a source that the five antennas see alike, and writes their table. `direction` is (time or 1, 3)."""
    frequencies = 100e6 + (np.arange(4) - 1.5) * width * 1e6
    late = CABLES_NS * 1e-9 - direction @ POSITIONS.T / 299_792_458
    signal = 100 * np.exp(2j * np.pi * rng.random((4, samples, 2, 1)))
    field = signal * np.exp(-2j * np.pi * frequencies[:, None, None, None] * late[:, None])
    field = field if width > 0 else field.conj()
    voltages = np.rint(np.stack([field.real, field.imag], -1)).astype(np.int8)
    write_guppi(tmp_path / "a.raw", voltages, samples, CHAN_BW=width, **keys)
    rows = (f"{e},{n},{u},{delay}" for (e, n, u), delay in zip(POSITIONS, CABLES_NS, strict=True))
    (tmp_path / "a.csv").write_text("\n".join(["east,north,up,delay_ns", *rows]))
    return voltages


def unit(azimuth, elevation):
    azimuth, elevation = np.radians(azimuth), np.radians(elevation)
    return np.stack([np.sin(azimuth) * np.cos(elevation), np.cos(azimuth) * np.cos(elevation), np.sin(elevation)], -1)


def seen_from(site, unix, position):
    """Astropy's coordinates of a J2000 position, or of a unit vector, at a site."""
    from astropy import units
    from astropy.coordinates import AltAz, EarthLocation, SkyCoord
    from astropy.time import Time

    frame = AltAz(obstime=Time(unix, format="unix"), location=EarthLocation.from_geodetic(site[1], site[0], site[2]))
    if len(position) == 2:
        return SkyCoord(*position, unit="deg").transform_to(frame)
    return SkyCoord(np.arctan2(*position[:2]) * units.rad, np.arcsin(position[2]) * units.rad, frame=frame)


def crab(seconds):
    sky = seen_from(SITE, 1719509547 + np.atleast_1d(seconds), CRAB)
    return unit(sky.az.deg, sky.alt.deg)


@pytest.mark.parametrize("width", [1.0, -1.0])
def test_beams_find_the_source_in_either_sideband(run, tmp_path, rng, width):
    voltages = source(tmp_path, rng, unit([70], [50]), width)
    run("beamform a.raw -o b.fil --antennas a.csv --azel 70,50 --azel 250,50 --integrate 24")
    (header, on), (other, off) = read_filterbank("b_000.fil"), read_filterbank("b_001.fil")
    assert_close(on, np.full((3, 4), 2 * 500.0**2), 0.01)
    sky = as_complex(voltages) if width > 0 else as_complex(voltages)[::-1].conj()
    late = CABLES_NS * 1e-9 - POSITIONS @ unit(250, 50) / 299_792_458
    beam = np.einsum("ctpa,ca->ctp", sky, np.exp(2j * np.pi * np.outer([98.5e6, 99.5e6, 100.5e6, 101.5e6], late)))
    assert_close(off, np.stack([x.mean(1) for x in windows((abs(beam[::-1]) ** 2).sum(-1), 24)]), 1e-5)
    expected = {"fch1": 101.5, "foff": -1, "tsamp": 24e-6, "nbits": 32, "nifs": 1, "az_start": 70, "za_start": 40}
    assert {key: header[key] for key in expected} == pytest.approx(expected)
    assert header["tstart"] == pytest.approx(60488 + 63147 / 86400, abs=1e-10)
    assert (header["source_name"], header["telescope_id"], other["ibeam"], other["nbeams"]) == ("B0531+21", 9, 1, 2)


def test_a_beam_tracks_the_sky_for_an_hour(run, tmp_path, rng, astropy):
    source(tmp_path, rng, crab(30 + 60 * np.arange(60)), 1.0, samples=60, TBIN=60.0)
    site = " ".join(map(str, SITE))
    run(f"beamform a.raw -o b.fil --antennas a.csv --site {site} --radec 05:34:31.92,+22:00:50.4 --integrate 30")
    header, power = read_filterbank("b.fil")
    assert_close(power, np.full((2, 4), 2 * 500.0**2), 0.005)
    assert (header["src_raj"], header["src_dej"]) == pytest.approx((53431.92, 220050.4))


def test_long_baselines_take_dut1_from_the_header_or_ask_for_it(run, tmp_path, voltages, astropy):
    (tmp_path / "a.csv").write_text("east,north,up\n0,0,0\n5000,0,0")
    command = "beamform a.raw --antennas a.csv --site 34 -107 0 --radec 83,22 -q -o"
    assert any("give --dut1" in line for line in run(f"{command} unknown.fil"))
    run(f"{command} given.fil --dut1 -0.8")
    write_guppi(tmp_path / "a.raw", voltages, 200, DUT1=-0.8)
    assert not any("--dut1" in line for line in run(f"{command} recorded.fil"))
    unknown, given, recorded = (read_filterbank(f"{name}.fil")[1] for name in ("unknown", "given", "recorded"))
    assert (recorded == given).all() and not np.allclose(unknown, given, rtol=0.01)


def test_one_antenna_needs_no_table(run, tmp_path, rng):
    voltages = int8(rng, 1, 300, 2, 1, 2)
    write_dada(tmp_path / "a.dada", voltages, RA="20:16:00.2", DEC="-00:30:30")
    run("beamform a.dada -o b.fil")
    header, power = read_filterbank("b.fil")
    assert_close(power, (voltages.astype(float) ** 2).reshape(3, 1, -1).sum(-1) / 100, 1e-6)
    assert (header["src_raj"], header["src_dej"]) == pytest.approx((201600.2, -3030))


@pytest.mark.parametrize("width", [1.0, -1.0])
def test_pyuvdata_finds_the_source_in_either_sideband(run, tmp_path, rng, pyuvdata, width):
    source(tmp_path, rng, crab(0), width, samples=2500)
    run(f"correlate a.raw -o a.uvh5 --antennas a.csv --site {' '.join(map(str, SITE))} --integrate 1000")
    uvdata = pyuvdata.UVData.from_file("a.uvh5")
    assert uvdata.polarization_array.tolist() == [-5, -6, -7, -8] and not uvdata.flag_array.any()
    assert uvdata.integration_time[::15].tolist() == pytest.approx([1e-3, 1e-3, 5e-4])
    uvdata.phase(ra=np.radians(CRAB[0]), dec=np.radians(CRAB[1]), cat_name="Crab")
    assert_close(uvdata.data_array[..., :2], np.full((45, 4, 2), 100.0**2), 0.01)


def test_cross_polarisations_flags_and_gaps_in_uvh5(run, tmp_path, pyuvdata):
    voltages = np.zeros((2, 800, 2, 3, 2), np.int8)
    voltages[:, :, 0, 0], voltages[:, :, 1, 1] = (2, 0), (0, 3)
    write_guppi(tmp_path / "a.raw", voltages, 100, lose=[2, 3, 4])
    (tmp_path / "a.csv").write_text("name,east,north,up,flagged\na,0,0,0,\nb,5,0,0,\nç,0,5,0,yes", "utf-8")
    run("correlate a.raw -o a.uvh5 --antennas a.csv --site -30.7 21.4 1000 --integrate 200")
    uvdata = pyuvdata.UVData.from_file("a.uvh5")
    assert uvdata.get_data(0, 1, "xy")[:, 0].tolist() == [6j, 0, 6j, 6j] and not uvdata.get_data(0, 1, "yx").any()
    assert uvdata.get_nsamples(0, 1, "xy")[:, 0].tolist() == [1, 0, 0.5, 1]
    assert uvdata.get_flags(0, 1, "xy")[:, 0].tolist() == [False, True, False, False] and uvdata.get_flags(1, 2).all()
    np.testing.assert_allclose(uvdata.uvw_array[1], [5, 0, 0], atol=1e-6)
    assert list(uvdata.telescope.antenna_names) == ["a", "b", r"\xe7"]


def test_antennas_in_one_place_are_named(tmp_path):
    observation = io.Observation(np.ones(1), 1, 1, samples=1, pols=1, antennas=3)
    antennas = io.Antennas.at(np.array([[0.0, 0, 0], [5, 0, 0], [0, 0, 0]]))
    with pytest.raises(ValueError, match="antennas '0' and '2' have the same position"):
        io.write_uvh5(tmp_path / "a.uvh5", [], observation, antennas, io.Site(0, 0, 0), integrate=1)


def test_the_sun_over_lwa_north_arm_through_uvh5(tmp_path, data, pyuvdata):
    lwa = np.load(data / "lwana_sun.npz")
    frequencies, site = lwa["freq_hz"], io.Site(*(float(lwa[key]) for key in ("lat_deg", "lon_deg", "height_m")))
    gains = lwa["good"] * np.exp(2j * np.pi * frequencies[:, None, None] * lwa["cable_delay_s"])
    sums = np.asarray(jaxdsp.correlate(lwa["voltages"])) * np.einsum("cpi,cqj->cpiqj", gains, gains.conj())
    width, start = frequencies[1] - frequencies[0], np.datetime64(int(lwa["time_unix"] * 1e6), "us")
    observation = io.Observation(frequencies, width, 1 / width, samples=1, pols=2, antennas=64, start=start)
    antennas = io.Antennas.at(lwa["antenna_enu_m"])
    io.write_uvh5(tmp_path / "a.uvh5", [(sums[None], [1])], observation, antennas, site, integrate=1)

    uvdata = pyuvdata.UVData.from_file(tmp_path / "a.uvh5")
    sun = seen_from(site, float(lwa["time_unix"]), lwa["source_enu"][list(lwa["source_names"]).index("Sun")]).icrs
    uvdata.phase(ra=sun.ra.rad, dec=sun.dec.rad, cat_name="Sun")
    parallel, autos = uvdata.data_array[..., :2].real.sum((1, 2), float), uvdata.ant_1_array == uvdata.ant_2_array
    assert 1 + 2 * parallel[~autos].sum() / parallel[autos].sum() == pytest.approx(1.377, abs=5e-4)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("correlate none.raw -o b.npz", "none.raw: no such file"),
        ("correlate . -o b.npz", ".: not a regular file"),
        ("correlate cut.raw -o b.npz", "cut.raw: cut short"),
        ("correlate huge.raw -o b.npz", "huge.raw: 1 channels of 1000000 antennas need"),
        ("correlate real.dada -o b.npz", "real.dada: its samples are real, and need --fine-channels"),
        ("correlate a.raw -o b.ms", "b.ms: its name needs to end in .npz or .uvh5"),
        ("correlate a.raw -o none/b.npz", "none/b.npz: its folder does not exist"),
        ("correlate a.raw -o mine.npz", "mine.npz: it exists; --overwrite"),
        ("correlate a.raw -o link.npz --overwrite", "link.npz: it is an input"),
        ("correlate a.raw -o b.npz --channels 2:9", "a.raw: it has channels 0:3"),
        ("correlate a.raw -o b.npz --fine-channels 1024", "a.raw: it has 1200 samples, but the filter bank needs"),
        ("correlate a.raw -o b.npz --devices 2", "--devices is 2"),
        ("correlate a.raw -o b.uvh5", "a.raw: it has 2 antennas, so UVH5 needs --antennas"),
        ("correlate a.raw -o b.uvh5 --antennas a.csv", "UVH5 needs --site"),
        ("correlate a.raw -o b.uvh5 --antennas a.csv --site 0 0 0", "UVH5 needs pyuvdata, from the `uvh5` extra"),
        ("beamform a.raw -o b.fil --antennas none.csv --azel 0,90", "none.csv: No such file"),
        ("beamform a.raw -o b.fil --antennas a.csv", "needs at least one --radec or --azel"),
        ("beamform a.raw -o b.fil --antennas a.csv --radec 1,2", "--radec needs --site"),
        ("beamform a.raw -o mine.fil --antennas a.csv --azel 0,90 --azel 0,-10", "mine_001.fil: it exists"),
    ],
)
def test_a_refusal_is_one_line_and_changes_no_file(run, voltages, tmp_path, monkeypatch, command, cause):
    monkeypatch.setitem(sys.modules, "pyuvdata", None)
    (tmp_path / "cut.raw").write_bytes((tmp_path / "a.raw").read_bytes()[:-1])
    write_guppi(tmp_path / "huge.raw", np.zeros((1, 1, 1, 10**6, 2), np.int8), 1)
    write_dada(tmp_path / "real.dada", voltages[:1, :, :, :1, 0])
    (tmp_path / "link.npz").symlink_to("a.raw")
    for name in ("a.csv", "mine.npz", "mine_001.fil"):
        (tmp_path / name).write_text("east,north,up\n0,0,0\n1,0,0")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    (line,) = run(command, status=1)
    assert cause in line
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_output_is_replaced_only_by_a_whole_file(run, voltages, tmp_path, monkeypatch):
    (tmp_path / "a.npz").write_text("earlier")
    with monkeypatch.context() as patch:
        patch.setattr(_report.Report, "progress", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert run("correlate a.raw -o a.npz --overwrite", status=130) == ["jaxdsp: interrupted"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.npz", "a.raw"]
    assert (tmp_path / "a.npz").read_text() == "earlier"
    assert run("correlate a.raw -o a.npz --overwrite --quiet") == []
    assert np.load("a.npz")["counts"].tolist() == [1200]


def test_a_long_run_shows_its_progress(run, voltages, small_chunks, monkeypatch):
    monkeypatch.setattr(_report, "LOG_SECONDS", 0)
    lines = run("correlate a.raw -o a.npz --integrate 500")
    assert [line.split(",")[0].strip() for line in lines[:-1]] == ["21%", "42%", "63%", "83%", "100%"]
    assert all("times real time" in line for line in lines)
