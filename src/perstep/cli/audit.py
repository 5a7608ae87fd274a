"""The command that scores judges and estimators against the truth."""
