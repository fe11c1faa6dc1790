import io

import numpy as np
import pandas as pd
import pytest
from astropy.table import Table
from matplotlib.text import Text
from spectra_files import FLUX, LINEAR, NOISE, WAVE, image, original, table, write

from spectra_plot import C, Options, Sheet, complete, plot_spectrum, tidy_row


@pytest.fixture
def row(tmp_path):
    figures = {"VREL": 1400, "VERR": 12.0, "TDR": 9.5, "SN1": 31.5, "SN2": 22.5, "SG": 0}
    return {"ID": "0210080", "DETECT": 1, "ORIGINALFILE": original(tmp_path / "a.fits"), **figures}


def panels(figure):
    return {ax.get_label(): ax for ax in figure.axes if ax.get_visible()}


def texts(figure):
    return [text.get_text() for text in figure.findobj(Text)]


def flux_line(figure):
    (line,) = [line for line in panels(figure)["main"].lines if line.get_label() == "flux"]
    return line.get_data()


def marks(figure):
    return [segment[0, 0] for segment in panels(figure)["main"].collections[0].get_segments()]


def plot_file(tmp_path, *contents, velocity=0, **options):
    path = write(tmp_path / "b.fits", *contents)
    return plot_spectrum({"ORIGINALFILE": path, "VREL": velocity}, **options)


def test_the_original_sheet(row):
    figure = plot_spectrum(row)
    axes = panels(figure)
    assert {"0210080_1", "1400 km/s", "12 km/s", "9.5", "31.5", "22.5", "SG"} <= set(texts(figure))
    assert axes["main"].get_xlabel() == "Rest wavelength in Å  (air, stated)"
    assert axes["main"].get_xlim()[0] == pytest.approx(4800 / (1 + 1400 / C))
    assert axes["strip"].get_xlim() == axes["main"].get_xlim()
    assert axes["observed"].get_xlim()[0] == pytest.approx(4800)
    assert [line.get_ydata()[0] for line in axes["strip"].lines] == [5, 17]
    assert axes["blue zoom"].get_xlim() == (5800, 6700)
    assert axes["red zoom"].get_xlim() == (8400, 8750)
    assert axes["thumbnail"].images[0].get_array().shape == (50, 50)
    assert "UNTRUSTED VELOCITY" not in texts(figure)


@pytest.mark.parametrize(("correct", "expected"), [(True, 8542.09), (False, 8581.98)])
def test_marks_fall_on_the_lines_in_either_frame(row, correct, expected):
    figure = plot_spectrum(row, correct, lines=[("Ca II", 8542.09)])
    x, flux = flux_line(figure)
    near = abs(x - expected) < 30
    assert marks(figure) == pytest.approx([expected], abs=0.02)
    assert x[near][flux[near].argmin()] == pytest.approx(expected, abs=2.6)
    assert panels(figure)["main"].get_xlabel().startswith("Rest" if correct else "Observed")


def test_marks_move_to_vacuum_and_the_data_stay(tmp_path):
    figure = plot_file(tmp_path, FLUX, LINEAR | {"VACUUM": True}, lines=[("b", 5175)])
    assert marks(figure) == pytest.approx([5176.44], abs=0.01)
    assert flux_line(figure)[0][0] == 5000
    assert "(vacuum, stated; file's unit assumed: Angstrom)" in panels(figure)["main"].get_xlabel()


def test_rows_of_pandas_and_astropy(row):
    frame = pd.DataFrame([row | {"ORIGINALFILE": str(row["ORIGINALFILE"])}])
    for result in (frame.iloc[0], next(frame.itertuples()), Table.from_pandas(frame)[0]):
        assert {"0210080_1", "1400 km/s"} <= set(texts(plot_spectrum(result)))


def test_interactive_shows_the_figure(row, monkeypatch):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    shown = []
    monkeypatch.setattr(pyplot, "show", lambda: shown.append(pyplot.gcf()))
    assert [plot_spectrum(row, interactive=True)] == shown
    pyplot.close("all")


def test_panels_without_data_give_up_their_space(row, tmp_path):
    bare = plot_file(tmp_path, FLUX, LINEAR | {"CRVAL1": 30000.0})
    assert set(panels(bare)) == {"main", "observed"} and "median S/N" in texts(bare)
    full = panels(plot_spectrum(row))["main"].get_position().height
    assert panels(bare)["main"].get_position().height > 2 * full


def test_zooms_are_as_asked_or_move_to_lines_that_are_covered(row):
    asked = panels(plot_spectrum(row, zooms=[(5100, 5250)]))
    assert asked["blue zoom"].get_xlim() == (5100, 5250) and "red zoom" not in asked
    moved = panels(plot_spectrum(row | {"VREL": 0.6 * C}))
    assert moved["blue zoom"].get_xlim() == (3680, 4400)
    assert moved["red zoom"].get_xlim() == (4800, 5300)
    assert panels(plot_spectrum(row, zooms=[(100, 200)]))["blue zoom"].get_xlim() == (5800, 6700)


def test_an_untrusted_velocity_is_marked(row, tmp_path):
    assert "UNTRUSTED VELOCITY" in texts(plot_spectrum(row | {"TDR": 2}))
    guess = plot_spectrum(original(tmp_path / "faint.fits", snr=0.1))
    assert "UNTRUSTED VELOCITY" in texts(guess)
    assert panels(guess)["main"].get_xlabel().startswith("Observed")


@pytest.mark.parametrize("offset", [0, -50, -100])
@pytest.mark.parametrize("with_noise", [True, False])
def test_spikes_and_a_noisy_end_leave_the_range_alone(tmp_path, offset, with_noise):
    flux, noise = FLUX + offset, NOISE.copy()
    flux[[100, 200]] = 1e6, -1e6
    noise[-50:] = 1000
    flux[-50:] += 1000 * np.random.default_rng(0).normal(size=50)
    errors = [image(noise, "ERR")] if with_noise else []
    low, high = panels(plot_file(tmp_path, flux, LINEAR, *errors))["main"].get_ylim()
    assert low < 48 + offset and high > 52 + offset and high - low < 100


def test_tiny_units_go_into_the_label(tmp_path):
    figure = plot_file(tmp_path, FLUX * 1e-19, LINEAR | {"BUNIT": "erg/s/cm**2/Angstrom"})
    assert panels(figure)["main"].get_ylabel() == "Flux (10⁻¹⁸ erg/s/cm²/Å)"
    assert np.median(flux_line(figure)[1]) == pytest.approx(5, rel=0.02)


def test_no_line_crosses_a_gap_and_no_gap_spreads(tmp_path):
    flux, wave = FLUX.copy(), WAVE + 300 * (np.arange(WAVE.size) >= 300)
    flux[100:120] = np.nan
    x, drawn = flux_line(plot_file(tmp_path, None, {}, table(wave=wave, flux=flux), smooth=3))
    assert list(x[np.isnan(drawn)]) == [*WAVE[100:120], 5749]
    assert np.nanstd(drawn) < FLUX.std() / 2 and np.nanmin(drawn) > 45


def test_text_stays_text(row, tmp_path):
    path = write(tmp_path / "$\\bad{$.fits".replace("\\", "_^"), FLUX, LINEAR | {"BUNIT": "$\\x$"})
    figure = plot_spectrum({"ID": "$\\x$", "ORIGINALFILE": path, "VREL": 0}, lines=[("$^$", 5200)])
    figure.savefig(io.BytesIO())  # as mathematics, each of these would raise
    assert "$\\x$_1" in texts(figure)


def test_a_reused_sheet_keeps_nothing_of_the_last_object(row, tmp_path):
    def pixels(sheet, result):
        canvas = sheet.draw(*complete(tidy_row(result), Options()), Options()).canvas
        canvas.draw()
        return np.array(canvas.buffer_rgba())

    bare = {"ORIGINALFILE": write(tmp_path / "b.fits", FLUX * 1e-18, LINEAR)}
    reused = Sheet()
    first = pixels(reused, row)
    assert np.array_equal(pixels(reused, bare), pixels(Sheet(), bare))
    assert np.array_equal(pixels(reused, row), first)


def test_guesses_and_cards_that_were_set_are_on_the_sheet(tmp_path):
    figure = plot_file(tmp_path, [FLUX, NOISE**2], LINEAR, cards={"CUNIT1": "nm"})
    assert "guessed: row 2 is the noise (ERRTYPE=variance)  ·  set: CUNIT1=nm" in texts(figure)


def test_the_axis_label_clears_the_ticks_of_a_panel_that_a_strip_shortens(row):
    figure = plot_spectrum(row)
    figure.canvas.draw()
    axis = figure.axes[0].xaxis
    assert axis.label.get_window_extent().y1 < axis.get_ticklabels()[1].get_window_extent().y0
