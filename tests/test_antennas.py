import numpy as np
import pytest

from jaxdsp import io

pytestmark = pytest.mark.filterwarnings("error")
POSITIONS = [[0, 0, 0], [1250.5, -3.25, 1]]


def read(tmp_path, text, *observation):
    (tmp_path / "antennas.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return io.read_antennas(tmp_path / "antennas.csv", *observation)


@pytest.mark.parametrize(
    "text",
    [
        "name,east,north,up\na,0,0,0\nb,1250.5,-3.25,1",
        "\ufeffNAME;East (m);North (m);Up (m)\r\na;0;0;0\r\nb;1250,5;-3,25;1\r\n",
        "Name;East;North;Up\na;0;0;0\nb;1.250,5;-3,25;1\n",
        "Positions east, north, up\n\nup\tname\tn\te\n\n0\ta\t0\t0\n\t\t\t\n1\tb\t-3.25\t1250.5\n",
        'Our array,,,\n,,,\n"name","east","north","up",\n a , 0, 0, 0,\n# moved in June\nb,"1,250.5",\u22123.25,1,\n',
        "# name east north up\na   0  0 0\nb\t1.2505e3  -3.25 +1\n",
        "name,east,north,up\n,(km),(m),(m)\na,0,0,0\nb,1.2505,-3.25,1",
        "sep=;\nantenna;east_km;north_cm;up_mm\na;0;0;0\nb;1.2505;-325;1000\n",
        'name,"East\n(m)",north,up\n# see,"notes\n"a\n",0,0,0\nb,1250.5,-3.25,1',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    antennas = read(tmp_path, text)
    assert antennas.names == ("a", "b")
    np.testing.assert_allclose(antennas.positions, POSITIONS, rtol=1e-15)


def test_a_row_of_totals_is_no_antenna(tmp_path):
    with pytest.warns(io.FileWarning, match="line 3: 'Total'"):
        assert read(tmp_path, "name,east,north,up\na,1,2,3\nTotal,1,2,3").names == ("a",)


def test_delays_flags_and_other_columns(tmp_path):
    with pytest.warns(io.FileWarning, match="ignoring the columns 'notes'"):
        antennas = read(tmp_path, "east,north,up,Delay X (ns),delay_y_us,flagged,notes\n0,0,0,5,1,,\n1,1,1,6,2,YES,wet")
    np.testing.assert_allclose(antennas.delays, [[5e-9, 6e-9], [1e-6, 2e-6]])
    assert (antennas.names, antennas.flagged.tolist()) == (("0", "1"), [False, True])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,y,z\n0,0,0", "no line names the columns east, north and up"),
        ("east,north,up\n", "no rows"),
        ("east,north,up\n0,0,0\n1,,1", "line 3: north is ''"),
        ("east,north,up\n#DIV/0!,0,0\n1,1,1", "line 2: east is '#DIV/0!'"),
        ('east,north,up,name\n0,0,0,"a\n1,1,1,b', "line 2: a quote opens and never closes"),
        ("east,north,up\n0,nan,0", "line 2: north is 'nan'"),
        ("east,north,up\n1,5,2,5,0", "line 2: it has 5 cells"),
        ("east;north;up\n1,250;0;0", "line 2: the comma in '1,250' may mark decimals or thousands"),
        ("east;north;up\n1,5;2.5;0", "line 2: '2.5' has a decimal point"),
        ("east,e,north,up\n0,0,0,0", "both 'east' and 'e'"),
        ("east,north,up,delay\n0,0,0,1", "'delay' needs a unit"),
        ("east,north,up,flag\n0,0,0,maybe", "line 2: the flag is 'maybe'"),
        ("name,east,north,up\na,0,0,0\na,1,1,1", "line 3: 'a' is on line 2 too"),
        ("east,north,up\n0,0,0".encode("utf-16"), "not UTF-8"),
    ],
)
def test_what_cannot_be_read_without_guessing(tmp_path, text, cause):
    with pytest.raises(io.FileError, match=f"antennas.csv: .*{cause}"):
        read(tmp_path, text)


def test_rows_are_matched_to_the_recording(tmp_path):
    def observation(*names):
        return io.Observation(np.ones(1), 1, 1, 1, pols=2, antennas=2, antenna_names=names)

    text = "name,east,north,up\n1a,1,0,0\n1c,2,0,0\n2b,3,0,0"
    assert read(tmp_path, text, observation("2bB", "1aB")).positions[:, 0].tolist() == [3, 1]
    with pytest.raises(io.FileError, match="no antenna '4e'"):
        read(tmp_path, text, observation("1a", "4e"))
    with pytest.raises(io.FileError, match="it has 3 antennas, but the recording has 2"):
        read(tmp_path, text, observation())
