"""A module for each scheme of locator, and the bases that they share."""
