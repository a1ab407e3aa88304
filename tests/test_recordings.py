import re
import warnings

import numpy as np
import pytest
from recordings import guppi_blocks, write_dada, write_guppi

from jaxdsp import io
from operations.correlate import visibilities
from support import as_complex, assert_close, int8

pytestmark = pytest.mark.filterwarnings("error::jaxdsp.io.FileWarning")
START = np.datetime64("2024-06-27T17:32:27")


@pytest.fixture
def voltages(rng):
    return int8(rng, 3, 40, 2, 2, 2)


@pytest.fixture
def samples():
    return pytest.importorskip("baseband.data", reason="needs baseband's sample files")


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"NPOL": 4},
        {"NBITS": 4},
        {"DIRECTIO": 1},
        {"DIRECTIO": 1, "pad_samples": True},
        {"DIRECTIO": 0},
        {"OVERLAP": 4},
        {"OVERLAP": 0, "PKTSIZE": 24},
        {"PKTSIZE": 8192},
        {"PIPERBLK": 10},
        {"PKTFMT": "SIMPLE"},
        {"quoted": True, "DIRECTIO": 1},
        {"OBSBW": None},
        {"CHAN_BW": None, "TBIN": None, "NBITS": None},
    ],
    ids=str,
)
def test_guppi_as_telescopes_write_it(tmp_path, voltages, keys):
    voltages = voltages >> 4 if keys.get("NBITS") == 4 else voltages
    recording = io.open_recording(write_guppi(tmp_path / "a.raw", voltages, 10, **keys))
    assert recording.read().dtype == np.int8
    assert_close(recording.read(), voltages)
    assert_close(recording.read(7, 33, channels=slice(1, 3)), voltages[1:, 7:33])
    chunks = [chunk.voltages for chunk in io.Stream(recording).chunks(20)]
    assert_close(np.concatenate(chunks, 1), voltages)
    o = recording.observation
    assert (o.frequencies.tolist(), o.start) == ([99e6, 100e6, 101e6], START)
    assert o.sample_time == pytest.approx(1e-6)


def test_guppi_with_one_polarisation_and_a_lower_sideband(tmp_path, voltages):
    voltages = voltages[:, :, :1, :1]
    recording = io.open_recording(write_guppi(tmp_path / "a.raw", voltages, 10, NANTS=None, CHAN_BW=-1.0))
    assert_close(recording.read(), voltages)
    assert recording.observation.frequencies.tolist() == [101e6, 100e6, 99e6]


def test_guppi_over_numbered_files(tmp_path, voltages):
    blocks = guppi_blocks(voltages, 10)
    paths = [tmp_path / f"scan[1].{number:04}.raw" for number in range(3)]
    for path, some in zip(paths, (blocks[:2], blocks[2:3], blocks[3:]), strict=True):
        path.write_bytes(b"".join(some))
    (tmp_path / "other.0001.raw").write_bytes(b"not this one")
    for given in (paths[0], str(tmp_path / "scan[1]"), paths):
        assert_close(io.open_recording(given).read(), voltages)
    assert_close(io.open_recording(paths[:1]).read(), voltages[:, :20])
    later = io.open_recording(paths[1])
    assert_close(later.read(), voltages[:, 20:])
    assert later.observation.start == START + np.timedelta64(20, "us")
    with pytest.raises(io.FileError, match="out of order"):
        io.open_recording(paths[::-1])


@pytest.mark.parametrize(("lose", "keys"), [([1], {}), ([1, 2], {"PIPERBLK": 10}), ([1, 2], {"PKTSIZE": 24})])
def test_a_missing_block_is_counted_and_later_samples_keep_their_times(tmp_path, voltages, lose, keys):
    with pytest.warns(io.FileWarning, match=f"{10 * len(lose)} of 40 samples are missing"):
        recording = io.open_recording(write_guppi(tmp_path / "a.raw", voltages, 10, lose=lose, **keys))
    valid = ~np.isin(np.arange(40) // 10, lose)[:, None, None]
    assert_close((recording.read(), recording.valid()), (voltages * valid[..., None], valid))


def test_guppi_time_from_synctime(tmp_path, voltages):
    path = write_guppi(tmp_path / "a.raw", voltages, 40, SYNCTIME=1719509540, PIPERBLK=4, PKTIDX=700_001)
    assert io.open_recording(path).observation.start == START + np.timedelta64(10, "us")


@pytest.mark.parametrize(("lost", "where"), [(1, "has 239 of its BLOCSIZE"), (300, "inside the header")])
def test_a_last_block_that_is_cut_short(tmp_path, voltages, lost, where):
    (path := tmp_path / "a.raw").write_bytes(b"".join(guppi_blocks(voltages, 10))[:-lost])
    with pytest.raises(io.FileError, match=f"a.raw: cut short.*{where}"):
        io.open_recording(path)
    with pytest.warns(io.FileWarning, match="cut short"):
        assert_close(io.open_recording(path, allow_cut=True).read(), voltages[:, :30])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"NBITS": 2}, "NBITS = '2' is not supported"),
        ({"NBITS": 16}, "NBITS = '16' is not supported"),
        ({"PKTFMT": "VDIF"}, "PKTFMT = 'VDIF' is not supported"),
        ({"DATATYPE": "FLOAT"}, "DATATYPE = 'FLOAT' is not supported"),
        ({"NPOL": 3}, "NPOL = '3' is not supported"),
        ({"BLOCSIZE": None}, "no BLOCSIZE"),
        ({"BLOCSIZE": 10**18}, "of its BLOCSIZE = 1000000000000000000 bytes"),
        ({"BLOCSIZE": -240}, "BLOCSIZE is '-240'"),
        ({"BLOCSIZE": 120}, "no header at byte"),
        ({"OBSNCHAN": 10**12}, "OBSNCHAN = '1000000000000' is not supported"),
        ({"OBSNCHAN": 14, "OBSBW": 7.0}, "do not fill BLOCSIZE"),
        ({"OBSNCHAN": "many"}, "OBSNCHAN is 'many'"),
        ({"NANTS": 4}, "but NANTS = 4"),
        ({"NANTS": 0}, "NANTS is '0'"),
        ({"TBIN": "nan"}, "TBIN is 'nan'"),
        ({"TBIN": 0}, "TBIN is 0"),
        ({"OBSBW": None, "CHAN_BW": None}, "no bandwidth"),
    ],
    ids=str,
)
def test_guppi_refusals(tmp_path, voltages, keys, cause):
    with pytest.raises(io.FileError, match=f"a.raw: .*{cause}"):
        io.open_recording(write_guppi(tmp_path / "a.raw", voltages, 10, **keys))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"OBSFREQ": 200.0}, "OBSFREQ changes"), ({"PKTIDX": 10**15}, "gap of"), ({"PKTIDX": 45}, "by 15")],
)
def test_guppi_blocks_that_do_not_belong_together(tmp_path, voltages, keys, cause):
    blocks = guppi_blocks(voltages, 10) + guppi_blocks(voltages, 10, **{"PKTIDX": 40} | keys)[:1]
    (tmp_path / "a.raw").write_bytes(b"".join(blocks))
    with pytest.raises(io.FileError, match=cause):
        io.open_recording(tmp_path / "a.raw")


@pytest.mark.parametrize(
    ("keys", "axes"),
    [
        ({"ORDER": "TFPA"}, (1, 0, 2, 3)),
        ({"ORDER": "TFS", "HDR_SIZE": 8192}, (1, 0, 3, 2)),
        ({"ORDER": "TAPF", "FILE_SIZE": None}, (1, 3, 2, 0)),
    ],
)
def test_dada_orders(tmp_path, voltages, keys, axes):
    recording = io.open_recording(write_dada(tmp_path / "a.dada", voltages, axes, **keys))
    assert_close(recording.read(), voltages)
    assert (recording.observation.frequencies.tolist(), recording.observation.start) == ([99e6, 100e6, 101e6], START)


def test_dada_whose_order_is_ambiguous_needs_to_be_told(tmp_path, voltages):
    path = write_dada(tmp_path / "a.dada", voltages[:, :, :, :1], (1, 2, 0, 3))
    with pytest.raises(io.FileError, match="no ORDER"):
        io.open_recording(path)
    assert_close(io.open_recording(path, order="TPF").read(), voltages[:, :, :, :1])


def test_dada_over_files_that_overlap_and_end_short(tmp_path, voltages):
    voltages = voltages[:1, :, :, :1]
    for start in (0, 15, 30):
        path, offset = tmp_path / f"2024-06-27-17:32:27_{400 + 4 * start:016}.000000.dada", 400 + 4 * start
        write_dada(path, voltages[:, start : start + 17], OBS_OFFSET=offset, OBS_OVERLAP=8, FILE_SIZE=68)
    recording = io.open_recording(min(tmp_path.iterdir()))
    assert_close(recording.read(), voltages)
    assert recording.observation.start == START + np.timedelta64(100, "us")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"NBIT": 2}, "NBIT = '2' is not supported"),
        ({"NDIM": 4}, "NDIM = '4' is not supported"),
        ({"INSTRUMENT": "CASPSR"}, "INSTRUMENT = 'CASPSR' is not supported"),
        ({"ENCODING": "OFFSET_BINARY"}, "ENCODING = 'OFFSET_BINARY' is not supported"),
        ({"STATE": "PPQQ"}, "STATE = 'PPQQ' is not supported"),
        ({"ORDER": "FTPA"}, "ORDER = 'FTPA' is not supported"),
        ({"HDR_SIZE": 10**15}, "HDR_SIZE = '1000000000000000' is not supported"),
        ({"NCHAN": 10**15}, "NCHAN = '1000000000000000' is not supported"),
        ({"NANT": 10**15}, "cut short"),
        ({"FILE_SIZE": 961}, "cut short: it has 960 of its FILE_SIZE = 961 bytes"),
        ({"TSAMP": None}, "no TSAMP"),
        ({"UTC_START": "yesterday"}, "UTC_START = 'yesterday'"),
    ],
    ids=str,
)
def test_dada_refusals(tmp_path, voltages, keys, cause):
    with pytest.raises(io.FileError, match=f"a.dada: .*{cause}"):
        io.open_recording(write_dada(tmp_path / "a.dada", voltages, **{"ORDER": "TFPA"} | keys))


@pytest.mark.parametrize(("content", "cause"), [(b"", "it is empty"), (bytes(range(256)) * 20, "neither a GUPPI")])
def test_other_files(tmp_path, content, cause):
    (tmp_path / "a.raw").write_bytes(content)
    with pytest.raises(io.FileError, match=cause):
        io.open_recording(tmp_path / "a.raw")


@pytest.mark.parametrize("name", ["a.raw", "a.dada"])
def test_a_damaged_file_is_read_or_refused_in_one_line(tmp_path, voltages, rng, name):
    """Values become extreme, bytes change and the file is cut, all at random."""
    path, extremes = tmp_path / name, [b"0", b"-1", b"2.5", b"1e25", b"1e-25", b"nan", b"9" * 18, b"x", b""]
    keys = {"PKTSIZE": 24, "OVERLAP": 0, "DIRECTIO": 0, "RA_STR": "1:2:3"}
    whole = write_guppi(path, voltages, 20, **keys) if name == "a.raw" else write_dada(path, voltages, ORDER="TFPA")
    content, outcomes = whole.read_bytes(), set()
    numbers = list(re.finditer(rb"(?<= )\d[\d.e-]*(?= )", content))
    for _ in range(300):
        damaged, number = bytearray(content), numbers[rng.integers(len(numbers))]
        value = extremes[rng.integers(len(extremes))].rjust(len(number[0]))
        damaged[number.end() - len(value) : number.end()] = value
        if rng.random() < 0.5:
            damaged[rng.integers(800)] = rng.integers(256)
        path.write_bytes(damaged[: rng.integers(len(damaged))] if rng.random() < 0.2 else damaged)
        try:
            with warnings.catch_warnings(action="ignore", category=io.FileWarning):
                recording = io.open_recording(path)
            assert recording.read(0, 8).size <= 2 * len(content)
            outcomes.add("read")
        except io.FileError as error:
            assert error.path == path and len(str(error).splitlines()) == 1
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def products(recording):
    total = visibilities(recording.read()).sum(0)[:, 0, :, 0]
    return total[0, 0], total[1, 1], total[0, 1]


def test_the_puppi_sample(samples):
    with pytest.warns(io.FileWarning, match="CHAN_BW"):
        recording = io.open_recording(samples.SAMPLE_PUPPI)
    assert products(recording) == (5358006, 6942881, 111329 - 113296j)
    assert (recording.observation.samples, recording.observation.channel_width) == (3904, 250)


def test_the_dada_sample(samples):
    assert products(io.open_recording(samples.SAMPLE_DADA)) == (328042, 295054, 5091 - 3187j)


def test_samples_and_times_equal_those_of_baseband(samples):
    from baseband import dada

    for path in (samples.SAMPLE_DADA, samples.SAMPLE_MEERKAT_DADA):
        recording = io.open_recording(path)
        ours = recording.read()[0, :, :, 0]
        with dada.open(path, "rs") as file:
            assert_close(ours if recording.layout.real else as_complex(ours), file.read())
            assert abs(recording.observation.start - file.start_time.datetime64) < np.timedelta64(2, "us")


def test_the_headers_of_vegas_and_breakthrough_listen(samples, tmp_path):
    with pytest.raises(io.FileError, match="cut short"):
        io.open_recording(samples.SAMPLE_VEGAS)
    with open(samples.SAMPLE_BLC, "rb") as header, open(tmp_path / "a.raw", "wb") as file:
        file.truncate(file.write(header.read()) + 2**27)
    o = io.open_recording(tmp_path / "a.raw").observation
    assert (o.channels, o.samples, o.feed, o.channel_width) == (64, 2**19, "circular", 2929687.5)
    assert (o.start - np.datetime64("2024-11-17T02:00:22")) / np.timedelta64(1, "s") == pytest.approx(
        1664 * 2**19 / 2929687.5
    )
    assert o.pointing == pytest.approx((83.6324, 22.0176))
