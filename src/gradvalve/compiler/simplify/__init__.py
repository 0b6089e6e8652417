"""The first pass: a staged computation becomes fewer and plainer terms, with the same values."""
