"""Judges fitted to labelled steps, here in seconds or by others, and what to label next."""

JUDGES = {
    "calibrated": "perstep.judges.fitted.calibration:calibrated",
    "classifier": "perstep.judges.fitted.classifier:classifier",
    "forest": "perstep.judges.fitted.forest:forest",
    "to_label": "perstep.judges.fitted.selection:to_label",
}
