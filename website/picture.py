"""Redraw the README's picture from the committed records. It needs Chrome or Chromium."""

from pathlib import Path

from uws_crop.figures.arms import curves
from uws_crop.figures.style import finish
from uws_crop.lab.sweeps.study import read_study
from uws_crop.studies import crop
from uws_crop.studies.crop.tables import trajectories

ROOT = Path(__file__).resolve().parents[1]

records = read_study(crop, ROOT / "data/crop").records
panels = {"fragment lean: the shortcut": "fragment_lean", "op margin: the anchor itself": "op_margin"}
figure = curves(trajectories(records, panels, ["all", "whole", "control"]))
note = f"cosines with the anchored direction; means of {len(records['all'])} seeds, in a band that holds every seed"
finish(figure, "Pulling cut lines teaches a shortcut, and skipping them does not", "measured", note=note, height=380)
figure.write_image(ROOT / "docs/fragment-lean.png", width=860, scale=2)
