"""Other packages' environments, behind our contract."""
