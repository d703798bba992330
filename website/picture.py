"""Redraw the pictures of the README and the landing page. It needs Chrome or Chromium."""

from pathlib import Path

from plotly.io import write_images

from uws_crop.figures.examples import cut_line, line_cosines, lowest_scored, suspects

ROOT = Path(__file__).resolve().parents[1]

figures = [cut_line(line_cosines(ROOT / "data/crop")), suspects(lowest_scored())]
files = [ROOT / "docs/cut-line.png", ROOT / "docs/wrong-labels.png"]
write_images(figures, files, width=580, height=[figure.layout.height for figure in figures], scale=2)
