"""Judges that are fitted to labelled steps in seconds, and the choice of what to label next."""

JUDGES = {
    "calibrated": "perstep.judges.fitted.calibration:calibrated",
    "forest": "perstep.judges.fitted.forest:forest",
    "to_label": "perstep.judges.fitted.selection:to_label",
}
